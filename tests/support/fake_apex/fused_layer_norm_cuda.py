"""In place of the compiled extension, whose presence shows that Apex can run."""
