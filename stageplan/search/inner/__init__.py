"""Shards one stage over the model axis, with an ILP."""
