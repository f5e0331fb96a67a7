"""Arrays as samples and labels: aligned columns, classes, splits, padding and statistics."""
