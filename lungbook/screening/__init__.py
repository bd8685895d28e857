"""From one scan to its findings: detection, measurement, evaluation and the report."""
