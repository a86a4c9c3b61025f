"""Writing weights in other programs' formats."""
