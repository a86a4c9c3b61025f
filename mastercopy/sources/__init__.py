"""Things that whole tensors can be read from, a format a module."""
