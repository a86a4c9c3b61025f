"""One checkpoint: its format, and writing, reading and loading it."""
