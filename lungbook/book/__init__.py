"""Execute the notebooks, judge the papers' claims from their results, and build the book."""
