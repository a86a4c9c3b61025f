"""Sequence-to-sequence tasks: the model generates a target text from a source text."""
