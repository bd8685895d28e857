"""Lung segmentation and its quality checks. The entry points are in `mask`."""
