"""Other ways to save tensors for backward than to keep them all, whole, on the device."""
