"""Exporting a model, its tokenizer and its adapters in Hugging Face's formats."""
