"""Reading users' data files, tokenising them, and building packed batches."""
