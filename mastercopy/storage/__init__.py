"""Writing to folders and buckets, so that a crash leaves a checkpoint either complete or absent."""
