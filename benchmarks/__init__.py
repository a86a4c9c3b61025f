"""mastercopy beside Transformers and DeepSpeed: python -m benchmarks"""
