"""Densitometry, tissue classification, and analyses of the whole-scan networks."""
