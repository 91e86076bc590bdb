"""Schedules that are made for one model."""
