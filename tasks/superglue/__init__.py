"""The eight SuperGLUE tasks, a file each."""
