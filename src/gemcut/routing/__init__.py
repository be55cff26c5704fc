"""Which kernel a layer runs, and why. Pure: dispatch and `explain` ask the same function.

levers.py      what the user asks for
roles.py       a layer's family and projection, from its name
policy.py      a layer's settings: levers, `impl`, strict mode, `activations`
devices.py     a GPU's capability, core and libraries
methods.py     each way to multiply: its kernels and its limits
rules.py       the order of precedence
experts.py     the same for a block's experts and its router
attention.py   the same for prefill attention
crossovers.py  the row counts at which one kernel overtakes another
fp4.py         the layers that ask for W4A4 on a GPU without FP4 kernels
listing.py     every kernel, and whether a device runs it
"""

from gemcut.routing.levers import CublasScope, GemmDispatch, parse_cublas_scope

__all__ = ["CublasScope", "GemmDispatch", "parse_cublas_scope"]
