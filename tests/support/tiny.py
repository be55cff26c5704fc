"""Tiny models and checkpoints. The packers follow the producers' layouts and use no code of gemcut's."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from gemcut.models.experts import packed_layers

SAMPLES = Path(__file__).parents[1] / "samples"
GPTQ, AWQ, COMPRESSED = "gptq-asym-zero0-g32", "awq-gemm-g128", "ct-w4a16-actorder-group"
BLOCK_FP8, MODELOPT = "fp8-block128-ragged", "modelopt-nvfp4"
E4M3 = torch.float8_e4m3fn
IDS = torch.tensor([[5, 17, 3, 60, 42, 9], [8, 8, 31, 4, 55, 20]])

_BASE = {
    "vocab_size": 64,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_LLAMA = {**_BASE, "intermediate_size": 96, "num_key_value_heads": 2}
_MOE = {**_LLAMA, "num_experts_per_tok": 2, "initializer_range": 0.1}
ARCHITECTURES = {
    "llama": _LLAMA,
    "qwen2": {**_LLAMA, "tie_word_embeddings": True},  # biases
    "qwen3": {**_LLAMA, "head_dim": 16},  # a norm over each head
    "phi3": _LLAMA,  # fused projections
    "gpt2": _BASE,  # Conv1D
    "gpt_neox": {**_BASE, "intermediate_size": 96},  # a renamed head
    "gptj": {**_BASE, "rotary_dim": 8},  # a computed table
    "falcon": _BASE,  # a subclass of nn.Linear
    "mixtral": {**_MOE, "num_local_experts": 3},
    "qwen2_moe": {
        **_MOE,
        "num_experts": 3,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    "gpt_oss": {**_MOE, "num_local_experts": 3, "head_dim": 16},  # experts in a layout of their own
}
# Too unusual for the tests that go through all architectures.
OTHERS = {
    "llama4_text": {**_MOE, "num_local_experts": 3, "head_dim": 16, "intermediate_size_mlp": 96},
    "granitemoe": {**_MOE, "num_local_experts": 3},
    "nemotron_h": {  # experts without a gate
        **_MOE,
        "layers_block_type": ["attention", "moe"],
        "head_dim": 16,
        "n_routed_experts": 3,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
    },
    "gemma4_text": {
        **_LLAMA,
        "head_dim": 16,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 3,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
}


def all_samples():
    folders = [SAMPLES, *map(Path, filter(None, [os.environ.get("GEMCUT_TEST_CHECKPOINTS")]))]
    found = [sorted(folder.glob("*/expected.safetensors")) for folder in folders]
    assert all(found), f"no samples in one of {folders}"
    return list({file.parent.name: file.parent for files in found for file in files}.values())


def model(kind="llama", dtype=torch.float32, **changes):
    config = transformers.AutoConfig.for_model(kind, **(ARCHITECTURES | OTHERS)[kind] | changes)
    return with_biases(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype))


def with_biases(made):
    """They start as zeros, which would hide one that is lost."""
    for name, parameter in made.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.02)
    return made.eval()


def saved(folder, kind="llama", dtype=torch.float32, **changes):
    model(kind, dtype, **changes).save_pretrained(folder)
    return folder


@torch.no_grad()
def output(made, ids=IDS):
    return made(ids.to(made.device))[0].float().cpu()


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def packed(module):
    """The packed layers by name, with a view of each that lies in a stack of experts."""
    return dict(packed_layers(module))


def assert_same_weights(actual, expected):
    assert packed(actual).keys() == packed(expected).keys() != set()
    for name, layer in packed(expected).items():
        assert torch.equal(actual.get_submodule(name).dequantize().cpu(), layer.dequantize().cpu()), name
    torch.testing.assert_close(
        dict(actual.named_parameters()), dict(expected.named_parameters()), rtol=0, atol=0
    )


def copy_sample(name, folder):
    return shutil.copytree(SAMPLES / name, folder / name, copy_function=shutil.copyfile)


@contextmanager
def edit_json(file):
    values = json.loads(file.read_text())
    yield values
    file.write_text(json.dumps(values))


@contextmanager
def edit_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    yield tensors
    save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def quantize_folder(folder, settings, pack, wanted=lambda layer: layer.endswith("proj")):
    """Gives the wanted layers of a plain checkpoint new, quantised weights.

    `pack(layer, n, k)` returns a layer's tensors and their exact value. Returns those values by layer,
    and the model that stock transformers makes of them.
    """
    with edit_tensors(folder) as tensors:
        layers = [name.removesuffix(".weight") for name, tensor in tensors.items() if tensor.dim() == 2]
        made = {layer: pack(layer, *tensors[f"{layer}.weight"].shape) for layer in filter(wanted, layers)}
        tensors.update({f"{layer}.weight": weight for layer, (_, weight) in made.items()})
    architecture = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    reference = architecture.from_pretrained(folder, dtype=torch.float32)
    for parameter in reference.parameters():
        parameter.data = parameter.data.clone()  # they map the file, which is about to change
    with edit_tensors(folder) as tensors:
        for layer, (parts, _) in made.items():
            del tensors[f"{layer}.weight"]
            tensors.update({f"{layer}.{part}": tensor for part, tensor in parts.items()})
    with edit_json(folder / "config.json") as config:
        config["quantization_config"] = settings
    return {layer: weight for layer, (_, weight) in made.items()}, reference


def words(values, bits=4, order=None):
    """Packs each row into int32 words, with the first value in the lowest bits."""
    count = 32 // bits
    rows = torch.nn.functional.pad(values, (0, -values.shape[1] % count)).view(len(values), -1, count)
    return sum(rows[..., (order or range(count))[i]] << bits * i for i in range(count)).int()


def integers(n, k, group_size, bits=4, shuffled=False, scale_dtype=torch.float16):
    """Random codes, zero points, scales and group index, with the weight that they stand for."""
    index = torch.arange(k) // (k if group_size == -1 else group_size)
    index = index[torch.randperm(k)] if shuffled else index
    groups = int(index.max()) + 1
    codes, zeros = torch.randint(2**bits, (n, k)), torch.randint(2**bits, (n, groups))
    scales = ((torch.rand(n, groups) + 0.5) * 0.2 / 2**bits).to(scale_dtype)
    return codes, zeros, scales, index, (codes - zeros[:, index]) * scales.float()[:, index]


def gptq(n, k, group_size=32, bits=4, shuffled=False, version=1):
    codes, zeros, scales, index, weight = integers(n, k, group_size, bits, shuffled)
    offset = {4: 0x11111111, 8: 0x01010101}[bits] if version == 1 else 0
    qzeros = (words(zeros.T, bits).long() - offset).int()
    return {
        "qweight": words(codes, bits).T,
        "qzeros": qzeros,
        "scales": scales.T,
        "g_idx": index.int(),
    }, weight


def awq(n, k, group_size=32):
    codes, zeros, scales, _, weight = integers(n, k, group_size)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {
        "qweight": words(codes.T, 4, order),
        "qzeros": words(zeros.T, 4, order),
        "scales": scales.T,
    }, weight


def compressed_int4(n, k, group_size=32, shuffled=False):
    codes, zeros, scales, index, weight = integers(n, k, group_size, 4, shuffled, torch.float32)
    tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_zero_point": words(zeros.T).T}
    tensors["weight_shape"] = torch.tensor([n, k])
    return tensors | ({"weight_g_idx": index.int()} if shuffled else {}), weight


def fp8(n, k, block, scale_name="weight_scale"):
    codes = (torch.randn(n, k) * 100).clamp(-448, 448).to(E4M3)
    scales = (torch.rand(-(-n // block[0]), -(-k // block[1])) + 0.5) * 1e-3
    weight = codes.float() * scales[torch.arange(n) // block[0]][:, torch.arange(k) // block[1]]
    return {"weight": codes, scale_name: scales}, weight


def modelopt_nvfp4(n, k, multiplier=None):
    multiplier = torch.rand(()) * 1e-4 + 1e-4 if multiplier is None else torch.tensor(multiplier)
    codes, scales = torch.randint(16, (n, k)), (torch.rand(n, k // 16) * 400 + 1).to(E4M3)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))
    weight = values * (scales.float() * multiplier).repeat_interleave(16, 1)
    pairs = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    return {"weight": pairs, "weight_scale": scales, "weight_scale_2": multiplier}, weight


GPTQ_SETTINGS = {"quant_method": "gptq", "bits": 4, "group_size": 32}
_INT4 = {"type": "int", "num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 32}
INT4_SETTINGS = {
    "quant_method": "compressed-tensors",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
}
NVFP4_SETTINGS = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def add_tokenizer(folder, chat_template=None):
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{number}" for number in range(4, 64))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(vocabulary)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", chat_template=chat_template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer
