"""Simulated domain shifts, and unsupervised and few-shot domain adaptation."""
