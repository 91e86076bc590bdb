"""The stage ILP, the cuts and the outer search."""
