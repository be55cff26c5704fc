"""Writes what the installed gemcut saves and offers: `python freeze.py FOLDER`. Run it once a release."""

import inspect
import json
import pickle
import sys
from operator import attrgetter
from pathlib import Path

import jax
import torch
import transformers
import typer.main
from safetensors.torch import save_file

import gemcut
import gemcut.backend.jax
from gemcut.cli import app
from gemcut.formats import Int4Weight
from gemcut.models.quantizing.overrides import share_attributes

SIZES = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
COMMON = SIZES | {
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
    "max_position_embeddings": 16,
}
# name: architecture, its settings, and the arguments of load
MODELS = {
    "qwen2-int4": (
        "qwen2",
        {"intermediate_size": 64, "num_key_value_heads": 1},
        {"format": "int4", "head": True},
    ),
    "llama-fp8": ("llama", {"intermediate_size": 48}, {"format": "fp8", "skip": "o_proj"}),
    "llama-nvfp4": ("llama", {"intermediate_size": 48}, {"format": "nvfp4"}),
    "llama-int8": ("llama", {"intermediate_size": 32}, {"format": "int8"}),
    "llama-nf4": ("llama", {"intermediate_size": 32}, {"format": "nf4"}),
    "gpt-oss-mxfp4": (
        "gpt_oss",
        {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 16, "num_local_experts": 4},
        {"format": "mxfp4", "skip": "self_attn"},
    ),
    "mixtral-int4": (
        "mixtral",
        {"intermediate_size": 32, "num_key_value_heads": 1, "num_local_experts": 3},
        {"format": "int4", "symmetric": True},
    ),
}
PICKLED = "mixtral-int4"


def layers():
    weight, bias = torch.randn(8, 160), torch.randn(8)
    made = {
        "int4": gemcut.Linear.from_float(weight, "int4", bias),
        "int4-zeros": gemcut.Linear.from_float(weight.half(), "int4", group_size=-1, symmetric=False),
        "fp8": gemcut.Linear.from_float(weight, "fp8", impl="eager"),
        "fp8-rows": gemcut.Linear.from_float(weight, "fp8", group_size=-1),
        "nvfp4": gemcut.Linear.from_float(weight, "nvfp4", bias),
        "int4-fp8-activations": gemcut.Linear.from_float(weight, "int4", activations="fp8"),
        "int8": gemcut.Linear.from_float(weight, "int8", bias),
        "mxfp4": gemcut.Linear.from_float(weight, "mxfp4"),
        "nf4": gemcut.Linear.from_float(weight, "nf4"),
        "dense": gemcut.Linear.from_float(weight, "dense", bias),
    }
    plain, index = made["int4"].quantized(), (torch.randperm(160) // 32).int()
    made["int4-act-order"] = gemcut.Linear(Int4Weight(plain.codes, plain.scales, 160, 32, None, index))
    made["conv1d"] = gemcut.quantize(transformers.Conv1D(8, 160), "dense")
    return made


def parameters(thing):
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return None
    return [f"{one.kind.name} {one.name}" + ("" if one.default is one.empty else "=") for one in found]


def options(command, words=()):
    found = {
        " ".join(words): sorted(name for one in command.params for name in one.opts + one.secondary_opts)
    }
    for name, inner in getattr(command, "commands", {}).items():
        found |= options(inner, (*words, name))
    return found


def interface():
    names = [*gemcut.__all__, "Linear.from_float", "Linear.dequantize", "backend.torch.binding.diagnostics"]
    names += [f"Engine.{name}" for name in vars(gemcut.Engine) if not name.startswith("_")]
    names += ["Experts.from_float"]
    for part in ("availability", "backend.jax", "blas", "controls", "routing"):
        names += [f"{part}.{name}" for name in attrgetter(part)(gemcut).__all__]
    names += [f"errors.{name}" for name, _ in inspect.getmembers(gemcut.errors, inspect.isclass)]
    return {
        "transformers": transformers.__version__,
        "names": {name: parameters(attrgetter(name)(gemcut)) for name in names},
        "commands": options(typer.main.get_command(app)),
    }


@torch.no_grad()
def freeze(folder):
    torch.manual_seed(0)
    expected = {"ids": torch.tensor([[3, 9, 27, 17, 5]]), "x": torch.randn(2, 160)}
    for name, (kind, settings, arguments) in MODELS.items():
        config = transformers.AutoConfig.for_model(kind, **COMMON, **settings)
        model = gemcut.quantize(transformers.AutoModelForCausalLM.from_config(config).eval(), **arguments)
        gemcut.save(model, folder / name)
        save_file(model.state_dict(), folder / f"{name}.state")
        expected[name] = model(expected["ids"]).logits

    model = gemcut.load(folder / PICKLED, device="cpu")
    expected["tokens"] = model.generate(expected["ids"], max_new_tokens=4, do_sample=False)
    # The pickle must not hold this machine's paths.
    model._gemcut_source = type(model._gemcut_source)(Path(PICKLED))
    model.name_or_path = model.model.name_or_path = model.config.name_or_path = PICKLED
    for owner in (model, model.model):
        share_attributes(owner)
    (folder / "model.pickle").write_bytes(pickle.dumps(model))

    made = layers()
    expected |= {f"layer {name}": layer(expected["x"]) for name, layer in made.items()}
    torch.save({name: layer.state_dict() for name, layer in made.items()}, folder / "layers.state")
    (folder / "layers.pickle").write_bytes(pickle.dumps(made))
    weight = gemcut.backend.jax.from_torch(made["int4-zeros"])[0]
    stack = jax.tree.map(lambda leaf: jax.numpy.stack([leaf, leaf]), weight)
    (folder / "jax.pickle").write_bytes(pickle.dumps((weight, stack)))

    save_file(expected, folder / "expected.safetensors")
    lines = json.dumps(interface()).replace('], "', '],\n"')
    (folder / "interface.json").write_text(lines + "\n")


if __name__ == "__main__":
    freeze(Path(sys.argv[1]))
