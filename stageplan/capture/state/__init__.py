"""All that a forward pass reads and writes besides its tensors."""
