"""What architectures are made of. A part reads transformers' modules, and uses their own weights."""

from gemcut.backend.torch.ops.experts import Selection
from gemcut.engine.parts.attention import Attention, Rotary
from gemcut.engine.parts.base import Binding, Part, Unsupported
from gemcut.engine.parts.mixture import Mixture, Router
from gemcut.engine.parts.mlp import GatedMlp
from gemcut.engine.parts.norm import Gains, RmsNorm
from gemcut.engine.parts.projection import Projection

__all__ = [
    "Attention",
    "Binding",
    "Gains",
    "GatedMlp",
    "Mixture",
    "Part",
    "Projection",
    "RmsNorm",
    "Rotary",
    "Router",
    "Selection",
    "Unsupported",
]
