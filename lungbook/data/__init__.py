"""Labelled cases: patch sets, cohorts of whole scans, and their splits by patient."""
