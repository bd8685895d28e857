"""Detection and correction of label errors."""
