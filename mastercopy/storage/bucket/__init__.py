"""Checkpoints in object storage, or at any other URL that fsspec reaches. docs/reference.md describes the protocol."""
