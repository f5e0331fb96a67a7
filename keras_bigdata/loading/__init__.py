"""The Loader, and the way of a batch from its cursor to the user's functions."""
