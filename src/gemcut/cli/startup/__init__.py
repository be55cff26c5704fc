"""`gemcut run` puts this folder on PYTHONPATH, so it must hold no module but sitecustomize."""
