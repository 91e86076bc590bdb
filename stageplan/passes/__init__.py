"""Rewrites and analyses of a captured graph."""
