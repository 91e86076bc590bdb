"""Predicted seconds and bytes.

Known gaps:

- Values that follow from the batch alone, such as masks and rotary tables, are not timed. Nor is a loss's tail.
- Under ZeRO-3 with 1F1B, the last block stays gathered between its forward and its backward, but two gathers count.
"""
