"""From a checkpoint to a model: its skeleton, matching the tensors, and reading them."""
