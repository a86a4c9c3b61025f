"""Exporting a model with its task: the pipeline and the model card."""
