"""The checkpoint format, and the code that writes and reads a single checkpoint."""
