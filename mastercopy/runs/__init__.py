"""A run's history: which checkpoints it has, which is current, and which may be deleted."""
