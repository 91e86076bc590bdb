"""Runs `torch.export` on a task, and watches for what it would get wrong."""
