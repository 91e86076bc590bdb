"""Attention under a mask, without a tensor of length × length."""
