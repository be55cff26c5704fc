"""Which kernel a layer runs, and why. Pure: dispatch and `explain` ask the same function."""
