"""Other programs' checkpoint files: `sources` reads them, and `exports` writes them."""
