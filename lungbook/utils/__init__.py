"""The cache, files, downloads, hardware and parallel jobs."""
