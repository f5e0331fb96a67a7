"""Many files as one lazy array."""
