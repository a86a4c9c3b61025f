"""The training loop, the pretraining and finetuning jobs, and a run's start-up and logs."""
