"""Readers of whole tensors, with one module for each checkpoint format."""
