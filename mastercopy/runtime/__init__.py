"""What surrounds a process: the other ranks, its device, the hub, and its exit."""
