"""What a rank holds: its parameters, their gradients and the buffers."""
