"""Makes a graph that sees some of a batch's rows give the whole batch's results."""
