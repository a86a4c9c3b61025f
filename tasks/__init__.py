"""The tasks that a model is finetuned and evaluated on."""
