"""Checkpoints in object storage, or at any other URL that fsspec reaches. docs/buckets.md describes the protocol."""
