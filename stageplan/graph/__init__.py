"""From a model and a batch to a tidy graph of operators, and its blocks."""
