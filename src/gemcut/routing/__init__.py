"""Which kernel a layer runs, and why. Pure: dispatch and `explain` ask the same function.

levers.py      what the user asks for
roles.py       a layer's family and projection, from its name
policy.py      all that a layer carries for the rules
devices.py     all that they know of a device
methods.py     each way to multiply: its kernels and its limits
rules.py       the order of precedence
crossovers.py  the measured row limits
fp4.py         the layers that ask for W4A4 in vain
listing.py     every kernel, and whether a device runs it
"""

from gemcut.routing.levers import CublasScope, GemmDispatch, parse_cublas_scope

__all__ = ["CublasScope", "GemmDispatch", "parse_cublas_scope"]
