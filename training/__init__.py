"""The one training loop, its engines, and what a run starts from and writes."""
