"""Which searches run. Each has a `SearchContext` of its own."""
