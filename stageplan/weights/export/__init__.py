"""The weights in the form in which other programs read them: as a folder, or one tensor at a time."""
