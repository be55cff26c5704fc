"""What architectures are made of. A part reads transformers' modules, and uses their own weights."""

from gemcut.backend.torch.ops.experts import Selection
from gemcut.engine.parts.attention import Attention, Rotary
from gemcut.engine.parts.base import Binding, Mixer, Part, Unsupported
from gemcut.engine.parts.latent import LatentAttention
from gemcut.engine.parts.mixture import Mixture, Router
from gemcut.engine.parts.mlp import GatedMlp
from gemcut.engine.parts.norm import Gains, RmsNorm
from gemcut.engine.parts.projection import Projection
from gemcut.engine.parts.recurrent import GatedDeltaNet, Mamba2, Recurrence

__all__ = [
    "Attention",
    "Binding",
    "Gains",
    "GatedDeltaNet",
    "GatedMlp",
    "LatentAttention",
    "Mamba2",
    "Mixer",
    "Mixture",
    "Part",
    "Projection",
    "Recurrence",
    "RmsNorm",
    "Rotary",
    "Router",
    "Selection",
    "Unsupported",
]
