"""Eager regions: calls that cannot be traced, each kept as one operator that runs the user's own Python."""
