"""The repeated layers inside an eager region, which are gathered and recomputed one at a time."""
