"""Reading from an object store."""
