"""The core's kernels, called on tensors.

Each of the engine's ops has a reference in plain torch beside its launcher. The reference serves the CPU, and
the kernel is tested against it.
"""
