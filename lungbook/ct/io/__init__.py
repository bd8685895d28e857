"""Readers and writers for CT file formats, and input validation."""
