"""Predicted seconds and bytes."""
