"""Every other causal language model and encoder, run on Transformers' own modules."""
