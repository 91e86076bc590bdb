"""Calls of a model as under DDP: each rank passes a batch of its own, and runs its own backward."""
