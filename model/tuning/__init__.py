"""Parameter-efficient finetuning: LoRA adapters and P-tuning prompts."""
