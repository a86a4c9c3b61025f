"""Readers that return unsharded tensors, with one module for each checkpoint format."""
