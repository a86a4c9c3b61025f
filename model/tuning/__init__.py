"""Training a small addition to a frozen model: LoRA's adapters and P-tuning's prompt."""
