"""Synthetic CT, generated from a seed: nodule patches, a chest with nodules, and emphysema."""
