"""The last linear layer with its cross-entropy, which need not hold the logits whole."""
