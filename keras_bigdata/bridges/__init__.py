"""The same batches in PyTorch and tf.data."""
