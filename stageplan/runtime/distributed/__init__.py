"""The job's ranks, their process groups, and what happens when one fails."""
