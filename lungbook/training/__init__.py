"""Recipes, the training loop, trained models, and their serialization."""
