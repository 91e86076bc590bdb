"""From a model and a batch to a graph."""
