"""Readers and validation for users' tables, patch sets and lists of scans."""
