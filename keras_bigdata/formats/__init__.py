"""Where the rows of each file format lie."""
