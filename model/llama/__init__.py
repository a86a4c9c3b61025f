"""The Llama family: Llama 2 and 3, Mistral, Qwen2, Qwen3 and SmolLM2. Its tensors have Transformers' names."""
