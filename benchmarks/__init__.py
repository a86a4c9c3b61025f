"""Benchmarks of mastercopy against Transformers and DeepSpeed. Run `python -m benchmarks`."""
