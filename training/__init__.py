"""The one training loop, the two jobs that it runs, how a run starts, and what it writes."""
