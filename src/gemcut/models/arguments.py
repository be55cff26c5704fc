"""Checks on arguments that several entry points take."""

from typing import Any

from gemcut.errors import ArgumentError
from gemcut.models.compat import is_pretrained_model


def is_causal_lm(model: Any) -> bool:
    """Whether it is a decoder-only language model of transformers, with its head."""
    if not is_pretrained_model(model):
        return False
    from transformers import GenerationMixin  # only now, so that a plain torch model does not import it

    return isinstance(model, GenerationMixin) and not model.config.is_encoder_decoder


def check_tokenizer(tokenizer: Any) -> None:
    if tokenizer is not None and not hasattr(tokenizer, "convert_ids_to_tokens"):
        raise ArgumentError(
            f"`tokenizer` must be one of transformers, not a {type(tokenizer).__name__}; "
            "pass what AutoTokenizer.from_pretrained returns"
        )
