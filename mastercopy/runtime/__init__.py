"""A process's environment: other ranks, its device, logging, the Hugging Face hub, and exit hooks."""
