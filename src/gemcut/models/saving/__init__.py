"""Writing a model as a checkpoint that other tools read too."""
