"""Tasks in which the model writes a target for a source."""
