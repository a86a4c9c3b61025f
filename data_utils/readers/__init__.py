"""Finding users' files, reading them as rows or lines, and writing rows back."""
