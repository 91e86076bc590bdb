"""The graph of operators that every later step reads, and its blocks."""
