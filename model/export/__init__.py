"""Writing a model, its tokenizer and its adapters as Hugging Face's libraries load them."""
