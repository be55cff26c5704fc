"""The core's kernels, called on tensors."""
