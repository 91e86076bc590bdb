"""Times the running job's devices and links. All ranks work at once, as in a step, and the slowest counts."""
