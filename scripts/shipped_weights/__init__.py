"""Code that only `train_weights.py` needs."""
