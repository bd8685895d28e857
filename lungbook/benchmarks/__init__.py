"""Benchmarks of lungbook against baseline MONAI and PyTorch recipes."""
