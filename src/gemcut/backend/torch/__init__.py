"""The PyTorch layer, its registered op and its eager path."""
