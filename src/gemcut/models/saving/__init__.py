"""Writing a model as a compressed-tensors checkpoint."""
