"""The files that go with a checkpoint's weights: all of the source's, but for those that `save` replaces."""

import re
import shutil
import warnings
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from gemcut.checkpoints import SIDE_CARS, Source
from gemcut.checkpoints.shards import stays_inside
from gemcut.checkpoints.source import ADAPTER_CONFIG, CONFIG
from gemcut.errors import CheckpointError
from gemcut.models.loading.generation_settings import GENERATION_CONFIG
from gemcut.models.saving.card import CARD

MAX_BYTES = 256 << 20
# Written anew, or describing weights that are gone. vLLM takes `params.json` for Mistral's own layout.
_REPLACED = (CONFIG, GENERATION_CONFIG, CARD, ADAPTER_CONFIG, *SIDE_CARS, "recipe.yaml", "params.json")
_WEIGHTS = re.compile(
    r".*\.(safetensors|gguf|ggml|onnx|onnx_data|h5|msgpack|ot|tflite|pb|mlmodel|nemo|ckpt|engine)"
    # A small pickle under any other name may be needed, such as a speech model's voices.
    r"|(.*model|consolidated|weights|checkpoint|optimizer|scheduler|scaler|rng_state|training_args).*"
    r"\.(bin|pt|pth|npz|pkl)"
    r"|.*\.index\.json"
)
# What a tokenizer that is given replaces.
_TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json",
    "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece.bpe.model",
    "tekken.json", "tiktoken.model", "chat_template.jinja", "chat_template.json",
)  # fmt: skip
_TEMPLATES = "additional_chat_templates/"
# Asked for by name where a repository's files cannot be listed.
_USUAL_FILES = (
    *_TOKENIZER_FILES, "normalizer.json", "preprocessor_config.json", "video_preprocessor_config.json",
    "processor_config.json", "LICENSE", "MODEL.toml",
)  # fmt: skip


@dataclass
class Companions:
    files: dict[str, Path] = field(default_factory=dict)  # by their path within the folder
    gaps: list[str] = field(default_factory=list)  # what could not be taken, and why


def companions(source: Source) -> Companions:
    found = Companions()
    try:
        sizes = source.sizes()
    except CheckpointError as error:
        sizes = dict.fromkeys(_USUAL_FILES, 0)
        found.gaps.append(f"only the usual ones were asked for, since gemcut {str(error).partition(';')[0]}")
    if source.offline:
        found.gaps.append(f"only those in the cache were taken, since the hub is away ({source.offline})")
    # Such as `original/`, `onnx/` or a trainer's `checkpoint-500/`.
    other_models = {name.partition("/")[0] for name in sizes if "/" in name and _is_weights(name)}
    for name, size in sizes.items():
        parts = name.split("/")
        is_hidden = any(part.startswith(".") or part == "__pycache__" for part in parts)
        if is_hidden or name in _REPLACED or parts[0] in other_models or _is_weights(name):
            continue
        if size > MAX_BYTES:
            found.gaps.append(f"{name} is over {MAX_BYTES >> 20} MiB")
        elif stays_inside(name) and (file := source.find(name)):
            if is_its_own(file, source):
                found.files[name] = file
            else:
                found.gaps.append(f"{name} is a link to another file, outside the folder")
    return found


def copy_companions(source: Source | None, tokenizer: Any, folder: Path) -> None:
    found = companions(source) if source else Companions()
    for name, file in found.files.items():
        is_replaced = tokenizer is not None and (name in _TOKENIZER_FILES or name.startswith(_TEMPLATES))
        if not is_replaced and not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if source and found.gaps:
        warnings.warn(
            f"not all files of {source.name} are saved: {'; '.join(found.gaps[:3])}. Copy any that you need",
            stacklevel=4,
        )


def is_its_own(file: Path, source: Source) -> bool:
    """Whether the file is safe to copy: a symlink in a cloned repository could point at any private file."""
    target = file.resolve()
    return target.name == file.name or target.is_relative_to(source.folder) or "blobs" in target.parts


def _is_weights(name: str) -> bool:
    """Whether the file holds model weights. sentence-transformers' folders such as `2_Dense` are kept."""
    return bool(_WEIGHTS.fullmatch(PurePosixPath(name).name)) and not re.match(r"\d+_[A-Z]\w*/", name)
