"""The training engines, DDP, FSDP and DeepSpeed, and their shared code for precision, schedules and random state."""
