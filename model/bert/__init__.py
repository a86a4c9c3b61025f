"""BERT and RoBERTa, built by Transformers and finetuned under our classifier head."""
