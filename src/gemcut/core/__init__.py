"""Finds, checks, builds and loads the core, gemcut's CUDA library. The only part that uses ctypes."""
