"""Which kernel each layer runs, and why."""
