"""Tasks in which the model picks one of several choices, by cloze or with a classifier head."""
