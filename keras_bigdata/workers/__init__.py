"""Background threads and processes, and the memory that they share."""
