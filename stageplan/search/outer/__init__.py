"""Chooses the stages, their submeshes, the microbatches, the schedule and the ZeRO level."""
