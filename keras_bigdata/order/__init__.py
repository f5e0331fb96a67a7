"""Which rows come when, as pure arithmetic."""
