"""One layer's tensors as a checkpoint of their own."""

import json

import torch
from safetensors.torch import save_file

from gemcut.checkpoints import Checkpoint, Unreadable
from gemcut.errors import CheckpointError


def open_tensors(folder, quantization, tensors):
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return Checkpoint.open(folder).contents()


def stored_layer(folder, quantization, tensors):
    contents = open_tensors(folder, quantization, {f"layer.{name}": t for name, t in tensors.items()})
    if isinstance(contents["layer.weight"], Unreadable):
        raise CheckpointError(contents["layer.weight"].problem)
    assert list(contents) == ["layer.weight"]
    return contents["layer.weight"]


def read_layer(folder, quantization, tensors, device="cpu"):
    return stored_layer(folder, quantization, tensors).read(torch.device(device))
