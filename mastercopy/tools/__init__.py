"""Examining, comparing and averaging checkpoints."""
