"""gemcut inside transformers' own `from_pretrained`, for tools that take only a path."""
