"""What the user pins and what the search returns, as plain data."""
