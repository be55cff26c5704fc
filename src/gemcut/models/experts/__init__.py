"""Mixtures of experts inside transformers' models."""

from gemcut.models.experts.modules import Experts as Experts  # where release 0.2.0's pickles look
from gemcut.models.experts.modules import (
    PackedExperts,
    SeparateExperts,
    pack_experts,
    packed_layers,
    restack,
    warn_of_separate,
)
from gemcut.models.experts.plain import (
    COMMON_NAMES,
    MIXTRAL_NAMES,
    PlainStack,
    can_unstack,
    holds_experts,
    is_llama4_stack,
)

__all__ = [
    "COMMON_NAMES",
    "MIXTRAL_NAMES",
    "PackedExperts",
    "PlainStack",
    "SeparateExperts",
    "can_unstack",
    "holds_experts",
    "is_llama4_stack",
    "pack_experts",
    "packed_layers",
    "restack",
    "warn_of_separate",
]
