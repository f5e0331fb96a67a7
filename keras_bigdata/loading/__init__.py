"""The Loader, its state, and all threads and processes."""
