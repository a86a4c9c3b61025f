"""Reading and writing the masters and moments of a model that is being trained."""
