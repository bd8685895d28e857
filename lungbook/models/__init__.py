"""Network architectures in plain PyTorch and MONAI. `fast` holds optional optimisations.

A classifier maps a batch of shape (n, 1, [z,] y, x) to logits of shape (n, outputs). Binary
classification needs one output: the log-odds of label 1.
"""
