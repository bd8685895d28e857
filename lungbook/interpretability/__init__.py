"""Receptive fields, unit selectivity and saliency maps."""
