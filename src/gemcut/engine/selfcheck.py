"""Compares the engine's kernels with their torch references, before their first use on an untested GPU."""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

from gemcut.backend.torch.linear import Linear
from gemcut.backend.torch.ops import fused, lora, sampling
from gemcut.engine.architectures import olmo
from gemcut.engine.architectures.llama import LlamaBlock
from gemcut.engine.batch import Batch
from gemcut.engine.cache import PagedCache
from gemcut.engine.graphs import Graphs
from gemcut.engine.network import Block, Network
from gemcut.engine.parts import (
    Attention,
    Binding,
    GatedDeltaNet,
    LatentAttention,
    Mamba2,
    Mixer,
    Part,
    RmsNorm,
    Rotary,
)
from gemcut.engine.runner import Runner
from gemcut.engine.sandwich import SandwichNetwork
from gemcut.engine.stream import Stream
from gemcut.errors import CoreError

_CPU = torch.device("cpu")
_WIDTH = 128
# Tokens of each of two sequences: prefill, a fused step twice so that its graph runs, and a mixed one.
_STEPS = ((150, 3), (1, 1), (1, 1), (20, 1))
_TOLERANCE = 3e-2


def check_network(network: Network, device: torch.device, dtype: torch.dtype) -> None:
    for head_size in {attention.cached.head_size for attention in network.find(Attention)} or {64}:
        check_step(device, dtype, head_size)
    for kind in TRIALS:
        if network.find(kind):
            check_part(device, dtype, kind)


@cache
def check_step(device: torch.device, dtype: torch.dtype, head_size: int) -> None:
    llama = partial(_llama, head_size=head_size)
    _compare("attention, norm and gate", lambda place: _run_network(place, dtype, llama), device)
    _compare("LoRA", lambda place: _run_lora(place, dtype), device)


@cache
def check_part(device: torch.device, dtype: torch.dtype, kind: type) -> None:
    _compare(kind.__name__, lambda place: _run_network(place, dtype, TRIALS[kind]), device)


@cache
def check_sampler(device: torch.device) -> None:
    def tokens(place: torch.device) -> Tensor:
        random = _Random(place)
        settings = sampling.pack([sampling.Sampling(1.3, 0.8, 50, 0.7, 0.01)] * 8, place)
        logits, noise, seen = random(8, 3000), random(8, 3000).square(), random(8, 3000) > 0
        return sampling.sample(logits, settings, noise, seen, logits.new_zeros(1, dtype=torch.long)).cpu()

    _judge("sampling", torch.equal(tokens(device), tokens(_CPU)), device)


def _compare(kernels: str, compute: Callable[[torch.device], Tensor], device: torch.device) -> None:
    ours, exact = (compute(place).float().cpu() for place in (device, _CPU))
    _judge(kernels, bool(((ours - exact).norm(dim=1) < _TOLERANCE * exact.norm(dim=1)).all()), device)


def _judge(kernels: str, is_right: bool, device: torch.device) -> None:
    if not is_right:
        raise CoreError(
            f"the {kernels} kernels are wrong on {torch.cuda.get_device_name(device)}; please report it. "
            "gemcut.load(..., fast_generate=False) does without them"
        )


class _Random:
    """The same numbers on every device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu").to(
            self._device
        )

    def layer(self, outputs: int, inputs: int) -> Linear:
        return Linear.from_float(self(outputs, inputs).cpu() / inputs**0.5, "int4").to(self._device)

    def norm(self, width: int) -> SimpleNamespace:
        return SimpleNamespace(weight=1 + self(width) / 4, eps=1e-5)

    def rotary(self, size: int) -> Rotary:
        return Rotary(SimpleNamespace(inv_freq=self(size // 2) / 8, attention_scaling=1.0))

    def network(self, blocks: list[Part], kind: type[Network] = Network) -> Network:
        return kind(nn.Identity(), blocks, RmsNorm(self.norm(_WIDTH)), nn.Identity())


def _llama_layer(random: _Random, head_size: int, index: int = 0) -> SimpleNamespace:
    heads = {"q_proj": 4, "k_proj": 2, "v_proj": 2}
    attention = SimpleNamespace(
        **{name: random.layer(count * head_size, _WIDTH) for name, count in heads.items()},
        **{name: random.norm(head_size) for name in ("q_norm", "k_norm")},
        o_proj=random.layer(_WIDTH, 4 * head_size),
        layer_idx=index,
        head_dim=head_size,
        scaling=head_size**-0.5,
    )
    mlp = SimpleNamespace(
        **{name: random.layer(_WIDTH, _WIDTH) for name in ("gate_proj", "up_proj", "down_proj")}
    )
    mlp.act_fn = nn.SiLU()
    norms = ("input_layernorm", "post_attention_layernorm", "post_feedforward_layernorm")
    return SimpleNamespace(self_attn=attention, mlp=mlp, **{name: random.norm(_WIDTH) for name in norms})


def _llama(random: _Random, head_size: int) -> Network:
    block = LlamaBlock(_llama_layer(random, head_size), random.rotary(head_size // 4 * 4), None)
    return random.network([block])


def _sandwich(random: _Random) -> Network:
    layer = _llama_layer(random, 64)
    layer.self_attn.q_norm, layer.self_attn.k_norm = random.norm(4 * 64), random.norm(2 * 64)
    return random.network([olmo.block(layer, {None: random.rotary(64)})], SandwichNetwork)


class _MixerBlock(Block):
    def __init__(self, random: _Random, mixer: Mixer) -> None:
        self.mixer, self.norm = mixer, RmsNorm(random.norm(_WIDTH))

    def __call__(self, h: Stream, batch: Batch) -> None:
        h.add(self.mixer(h.norm(self.norm), batch))


def _hybrid(random: _Random, is_mamba: bool) -> Network:
    heads, size = 8, 32
    channels = (2 + heads) * size
    module = SimpleNamespace(
        **dict.fromkeys(("num_heads", "num_v_heads"), heads),
        **dict.fromkeys(("n_groups", "num_k_heads"), 1),
        **dict.fromkeys(("ssm_state_size", "head_dim", "head_k_dim", "head_v_dim"), size),
        **{name: random(heads) - 2 for name in ("A_log", "dt_bias", "D")},
        layer_idx=0,
        activation="silu",
        conv1d=SimpleNamespace(weight=random(channels, 1, 4) / 2, bias=random(channels) / 2),
        norm=random.norm(heads * size if is_mamba else size),
        in_proj=random.layer(channels + heads * (size + is_mamba), _WIDTH),
        out_proj=random.layer(_WIDTH, heads * size),
    )
    mixer = (
        Mamba2(module)
        if is_mamba
        else GatedDeltaNet(module, [module.in_proj], [random.layer(2 * heads, _WIDTH)])
    )
    attention = LlamaBlock(_llama_layer(random, 64, 1), random.rotary(64), None)
    return random.network([_MixerBlock(random, mixer), attention])


def _latent(random: _Random) -> Network:
    heads, rank, size = 4, 256, 32
    module = SimpleNamespace(
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank"), rank),
        **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim"), size),
        **{name: random.norm(rank) for name in ("q_a_layernorm", "kv_a_layernorm")},
        **{name: random.layer(heads * 2 * size, rank) for name in ("q_b_proj", "kv_b_proj")},
        layer_idx=0,
        num_heads=heads,
        scaling=1 / 8,
        q_a_proj=random.layer(rank, _WIDTH),
        kv_a_proj_with_mqa=random.layer(rank + size, _WIDTH),
        o_proj=random.layer(_WIDTH, heads * size),
    )
    return random.network([_MixerBlock(random, LatentAttention(module, random.rotary(size)))])


# A small network for each kind of part that has kernels of its own.
TRIALS: dict[type, Callable[[_Random], Network]] = {
    GatedDeltaNet: partial(_hybrid, is_mamba=False),
    Mamba2: partial(_hybrid, is_mamba=True),
    LatentAttention: _latent,
    SandwichNetwork: _sandwich,
}


@torch.no_grad()
def _run_network(device: torch.device, dtype: torch.dtype, make: Callable[[_Random], Network]) -> Tensor:
    network = make(random := _Random(device))
    network.bind(Binding(dtype, device))
    network.refresh()

    runner, cache, results = Runner(network, Graphs(device)), PagedCache(network.cached, dtype, device), []
    sequences = [cache.open(), cache.open()]
    for counts in _STEPS:
        step = list(zip(sequences, counts, strict=True))
        positions = np.concatenate([sequence.length + np.arange(count) for sequence, count in step])
        results.append(runner.run(cache, step, random(sum(counts), _WIDTH), positions).cpu().clone())
    return torch.cat(results)


def _run_lora(device: torch.device, dtype: torch.dtype) -> Tensor:
    random = _Random(device)
    adapters = lora.Adapters(random(16, _WIDTH).to(dtype), random(64, 8).to(dtype), random(16) / 32, (48, 16))
    matmul, x = random.layer(64, _WIDTH).matmul, random(40, _WIDTH).to(dtype)
    weights = fused.Weights(matmul, (matmul,), None, adapters)
    y = x.new_zeros(len(x), 64)
    lora.add_up(y, lora.down(x, adapters))
    return torch.cat((y, fused.multiply(weights, x[:3])))
