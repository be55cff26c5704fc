"""Find, check, build and load the native library. The only part that uses ctypes."""
