"""The kernels and settings that only a CPU needs."""
