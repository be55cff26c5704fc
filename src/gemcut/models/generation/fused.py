"""A Llama-like decoding step in five or eight kernels a block, each starting before the last has ended."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, rms_norm

from gemcut.backend.torch.ops.fused import Attender, ChainedStream, FusedStream, Norm, Projection
from gemcut.models.generation.llama import Llama, epsilon
from gemcut.models.generation.session import State
from gemcut.routing.crossovers import FUSED_ROWS

# Shown each result as soon as it is queued, with the stock modules whose input or output it stands for,
# and the one whose input it was added to, if any.
Watcher = Callable[[Tensor, str, tuple[nn.Module, ...], nn.Module | None], None]


class FusedModel:
    """The joined weights. Calling it makes a step over one state."""

    def __init__(self, llama: Llama) -> None:
        self.llama = llama
        self.projections = [
            [Projection(layers) for layers in (block.qkv, (block.out,), block.gate_up, (block.down,))]
            for block in llama.blocks
        ]
        # The first norm has no matmul before it. The last is listed because a matmul must have one after it.
        in_blocks = [norm for block in llama.blocks for norm in (block.attention_norm, block.mlp_norm)]
        self._modules = [*in_blocks[1:], llama.norm]
        self._gains = self._stack_gains()
        # Residual times gain is kept in 16 bits before it is normalised; a gain up to 1 cannot overflow.
        self._factors = self._gains.abs().amax(1, keepdim=True).clamp(min=2**-20).log2().ceil().exp2()
        parts = zip(self._gains, self._factors[:, 0].tolist(), map(epsilon, self._modules), strict=True)
        self.norms = [Norm(*part) for part in parts]

    def refresh(self) -> None:
        torch.div(self._stack_gains(), self._factors, out=self._gains)
        for projections in self.projections:
            for projection in projections:
                projection.refresh()

    def __call__(self, state: State) -> "FusedStep":
        return FusedStep(self, state, chained=state.rows > FUSED_ROWS)

    def _stack_gains(self) -> Tensor:
        return torch.stack([module.weight for module in self._modules]).float()


class FusedStep:
    def __init__(self, fused: FusedModel, state: State, chained: bool) -> None:
        self._fused, self._state = fused, state
        self._new_stream = ChainedStream if chained else FusedStream
        llama, cache = fused.llama, state.keys[0]
        block = llama.blocks[0]
        self._attended = cache.new_empty(state.rows, block.out.in_features)
        self._attender = Attender(block.out.in_features // llama.head_size, cache, state.length, state.starts)

    def prepare(self, model: Any, limit: int) -> None:
        self._fused.refresh()
        count = min(self._state.capacity, limit - 1)  # no further: some embeddings rescale beyond a length
        positions = torch.arange(count, device=self._attended.device)[None]
        cos, sin = self._fused.llama.rotary(self._attended, positions)
        self._attender.cos[:count], self._attender.sin[:count] = cos[0], sin[0]

    def __call__(self, model: Any, watch: Watcher = lambda *shown: None) -> Tensor:
        llama, state, norms = self._fused.llama, self._state, self._fused.norms
        stream = self._new_stream(embedding(state.tokens, llama.embedding.weight).to(self._attended.dtype))
        watch(stream.residual, "input", (llama.blocks[0].attention_norm,), None)
        for index, (block, projections) in enumerate(zip(llama.blocks, self._fused.projections, strict=True)):
            qkv, out, gate_up, down = projections
            if index == 0:
                heads = stream.multiply(qkv, _normalize(stream.residual, block.attention_norm))
            else:
                heads = stream.feed(qkv)
            watch(heads, "output", block.qkv, None)
            self._attender(block.attention, heads, state.keys[index], state.values[index], self._attended)
            watch(self._attended, "input", (block.out,), None)
            stream.add(out, self._attended, norms[2 * index])
            watch(stream.residual, "input", (block.mlp_norm,), block.attention_norm)
            gated = stream.feed(gate_up, gated=True)
            watch(gated, "input", (block.down,), None)
            stream.add(down, gated, norms[2 * index + 1])
            watch(stream.residual, "output", (block.module,), block.mlp_norm)
        return llama.head(_normalize(stream.residual, llama.norm))


def _normalize(x: Tensor, norm: Any) -> Tensor:
    return rms_norm(x, x.shape[1:], norm.weight.to(x.dtype), epsilon(norm))
