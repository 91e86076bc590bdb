"""Makes the user's own operations on shards do what they would in one process, or refuses them."""
