"""Trainers whose loss is not captured: it runs as it is, and calls the planned model."""
