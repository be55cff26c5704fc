"""The multimodal models whose text the fast loop can decode, and the inputs that carry their media.

In these models, images, video and sound affect later tokens only through the KV cache. So the model's own
forward can run such a prompt, and the fast loop can take over from its cache.
"""

from typing import Any

_MODEL_TYPES = ("gemma3", "gemma4", "gemma4_unified", "llama4", "mistral3", "qwen3_5", "qwen3_5_moe")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_MEDIA = (
    *("pixel_values", "pixel_values_videos", "input_features", "input_features_mask", "mm_encoder_outputs"),
    *("image_sizes", "image_grid_thw", "video_grid_thw", "image_position_ids", "video_position_ids"),
    "num_frames_per_video",
)


def inputs(model: Any) -> tuple[str, ...]:
    """The arguments of the model's forward that matter for the prompt, and for no later token."""
    return (*_MEDIA, *_TOKEN_TYPES) if model.config.model_type in _MODEL_TYPES else ()


def token_type_inputs(model: Any) -> tuple[str, ...]:
    """The arguments that mark which tokens are media. They have no effect while they are all zero."""
    return _TOKEN_TYPES if model.config.model_type in _MODEL_TYPES else ()
