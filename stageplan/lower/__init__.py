"""From a graph and a plan to modules of local operators and explicit collectives."""
