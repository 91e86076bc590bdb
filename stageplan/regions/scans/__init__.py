"""Scans and short convolutions along the row. Each call stays whole, so that its own kernel can run it."""
