"""The training engines, DDP and DeepSpeed, and their shared code for precision, schedules and random state."""
