"""Public and synthetic datasets: their registry, downloads and generators."""
