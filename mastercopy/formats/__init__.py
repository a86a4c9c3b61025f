"""Other programs' checkpoint files: `imports` reads them, and `exports` writes them."""
