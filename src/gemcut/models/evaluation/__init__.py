"""What quantising has cost a model."""
