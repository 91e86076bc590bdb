"""A mixture of experts as one operator: from sorting the tokens by expert to adding up each one's results.

A *slot* is one of a token's choices of expert. A *stack* is a tensor with an entry for each expert.
"""
