"""Where bytes go: a folder or a bucket, written so that a crash leaves it whole or absent."""
