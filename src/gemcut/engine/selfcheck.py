"""Holds the engine's kernels to their references, before their first use on an untested GPU."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

from gemcut.backend.torch.linear import Linear
from gemcut.backend.torch.ops import fused, lora, sampling
from gemcut.engine.architectures.llama import LlamaBlock
from gemcut.engine.cache import PagedCache
from gemcut.engine.graphs import Graphs
from gemcut.engine.network import Network
from gemcut.engine.parts import Binding, RmsNorm, Rotary
from gemcut.engine.runner import Runner
from gemcut.errors import CoreError

_CPU = torch.device("cpu")
_WIDTH = 128
# Tokens of each of two sequences: prefill, a fused step twice so that its graph runs, and a mixed one.
_STEPS = ((150, 3), (1, 1), (1, 1), (20, 1))
_TOLERANCE = 3e-2


@cache
def check_step(device: torch.device, dtype: torch.dtype, head_size: int) -> None:
    for name, compute in (("attention, norm and gate", _run_block), ("LoRA", _run_lora)):
        ours, exact = (compute(place, dtype, head_size).float().cpu() for place in (device, _CPU))
        _judge(name, bool(((ours - exact).norm(dim=1) < _TOLERANCE * exact.norm(dim=1)).all()), device)


@cache
def check_sampler(device: torch.device) -> None:
    def tokens(place: torch.device) -> Tensor:
        random = _Random(place)
        settings = sampling.pack([sampling.Sampling(1.3, 0.8, 50, 0.7, 0.01)] * 8, place)
        logits, noise, seen = random(8, 3000), random(8, 3000).square(), random(8, 3000) > 0
        return sampling.sample(logits, settings, noise, seen, logits.new_zeros(1, dtype=torch.long)).cpu()

    _judge("sampling", torch.equal(tokens(device), tokens(_CPU)), device)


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


@torch.no_grad()
def _run_block(device: torch.device, dtype: torch.dtype, head_size: int) -> Tensor:
    random, heads = _Random(device), {"q_proj": 4, "k_proj": 2, "v_proj": 2}
    attention = SimpleNamespace(
        **{name: random.layer(count * head_size, _WIDTH) for name, count in heads.items()},
        **{name: random.norm(head_size) for name in ("q_norm", "k_norm")},
        o_proj=random.layer(_WIDTH, 4 * head_size),
        layer_idx=0,
        head_dim=head_size,
        scaling=head_size**-0.5,
    )
    mlp = SimpleNamespace(
        **{name: random.layer(_WIDTH, _WIDTH) for name in ("gate_proj", "up_proj", "down_proj")}
    )
    mlp.act_fn = nn.SiLU()
    norms = {name: random.norm(_WIDTH) for name in ("input_layernorm", "post_attention_layernorm")}
    rotary = Rotary(SimpleNamespace(inv_freq=random(head_size // 4 * 2) / 8, attention_scaling=1.0))
    block = LlamaBlock(SimpleNamespace(self_attn=attention, mlp=mlp, **norms), rotary, None)
    network = Network(nn.Identity(), [block], RmsNorm(random.norm(_WIDTH)), nn.Identity())
    network.bind(Binding(dtype, device))
    network.refresh()

    runner, cache, results = Runner(network, Graphs(device)), PagedCache(network.cached, dtype, device), []
    sequences = [cache.open(), cache.open()]
    for counts in _STEPS:
        step = list(zip(sequences, counts, strict=True))
        positions = np.concatenate([sequence.length + np.arange(count) for sequence, count in step])
        results.append(runner.run(cache, step, random(sum(counts), _WIDTH), positions).cpu().clone())
    return torch.cat(results)


def _run_lora(device: torch.device, dtype: torch.dtype, head_size: int) -> Tensor:
    random = _Random(device)
    adapters = lora.Adapters(random(16, _WIDTH).to(dtype), random(64, 8).to(dtype), random(16) / 32, (48, 16))
    matmul, x = random.layer(64, _WIDTH).matmul, random(40, _WIDTH).to(dtype)
    weights = fused.Weights(matmul, (matmul,), None, adapters)
    y = x.new_zeros(len(x), 64)
    lora.add_up(y, lora.down(x, adapters))
    return torch.cat((y, fused.multiply(weights, x[:3])))
