"""Figures, viewers and widgets."""
