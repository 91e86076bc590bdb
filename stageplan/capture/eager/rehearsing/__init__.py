"""Runs of a region on made-up weights, from which its results' forms and its cost are found."""
