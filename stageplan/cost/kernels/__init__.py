"""What the kernels of a plain operator compute, move and keep."""
