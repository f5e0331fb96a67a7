"""Everything that knows how Keras trains."""
