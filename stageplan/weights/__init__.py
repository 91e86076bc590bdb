"""Where the weights come from, and where they are saved."""
