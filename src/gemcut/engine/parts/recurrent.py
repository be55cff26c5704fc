"""Layers that mix tokens through a recurrent state: Gated DeltaNet and Mamba-2."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from gemcut.backend.torch.ops.recurrent import UNLIMITED, Inputs, Layer, RecurrentState, recur
from gemcut.core.recurrent import MOST_HEAD_SIZE, MOST_NORM_WIDTH, TAPS
from gemcut.engine.batch import Batch
from gemcut.engine.parts.base import Binding, Input, Mixer, Unsupported
from gemcut.engine.parts.norm import read_norm
from gemcut.engine.parts.projection import Projection
from gemcut.engine.stream import Product


class Recurrence(Mixer):
    """What Gated DeltaNet and Mamba-2 share: a short convolution, a decaying state and a gated norm."""

    cached: RecurrentState

    def __init__(self, module: Any, state: RecurrentState, norm_width: int) -> None:
        self.layer, self.cached, self.out = module.layer_idx, state, Projection(module.out_proj)
        self._module, self._norm_width = module, norm_width
        sizes = state.key_size, state.value_size
        if any(size % 8 or size > MOST_HEAD_SIZE for size in sizes):
            raise Unsupported(
                "its recurrent states are {} x {}, ".format(*sizes)
                + f"and the kernels take multiples of 8 up to {MOST_HEAD_SIZE}"
            )
        if module.conv1d.weight.shape != (state.channels, 1, TAPS) or module.activation not in (
            "silu",
            "swish",
        ):
            raise Unsupported(f"its recurrent layers do not have a convolution of {TAPS} taps with a SiLU")
        if state.heads % state.key_heads or norm_width > MOST_NORM_WIDTH:
            raise Unsupported(
                "the heads of its recurrent layers are not in equal groups that the kernels take"
            )
        self._gain, self._epsilon = read_norm(module.norm)

    def attach(self, binding: Binding) -> None:
        m = self._module
        bias, skips = m.conv1d.bias, m.D if self.cached.kind == "mamba" else None
        self._op = Layer(
            self.cached,
            binding.mirror(m.conv1d.weight[:, 0]),
            None if bias is None else binding.mirror(bias),
            binding.mirror(m.A_log),
            binding.mirror(m.dt_bias),
            None if skips is None else binding.mirror(skips),
            binding.mirror(self._gain),
            self._norm_width,
            self._epsilon,
            getattr(m, "time_step_limit", None) or UNLIMITED,
        )

    def __call__(self, x: Input, batch: Batch) -> Product:
        return Product(self.out, recur(self._op, self._project(x), batch.runs(self.layer)))

    def _project(self, x: Input) -> Inputs:
        raise NotImplementedError

    def _by_key_head(self, *columns: Tensor) -> list[Tensor]:
        return [one.unflatten(1, (self.cached.key_heads, -1)) for one in columns]


class GatedDeltaNet(Recurrence):
    def __init__(
        self, module: Any, qkvz: Sequence[nn.Module], ba: Sequence[nn.Module], interleaved: bool = False
    ) -> None:
        """`qkvz` give queries, keys, values and the output gate, and `ba` the write strength and decay.

        If `interleaved`, their outputs are grouped by key head (Qwen3-Next).
        """
        sizes = module.num_v_heads, module.num_k_heads, module.head_k_dim, module.head_v_dim
        super().__init__(module, RecurrentState("delta_net", *sizes), module.head_v_dim)
        self._layers, self._interleaved = (qkvz, ba), interleaved
        self.projections = [Projection(*qkvz, *ba)]

    def attach(self, binding: Binding) -> None:
        super().attach(binding)
        # Checkpoints often leave the small `ba` layers unquantised, and then they need a matmul of their own.
        if not self.projections[0].fusable(1):
            self.projections = [Projection(*layers) for layers in self._layers]
            for projection in self.projections:
                projection.attach(binding)

    def _project(self, x: Input) -> Inputs:
        state = self.cached
        if len(self.projections) == 1:
            qkvz, ba = x.feed(self.projections[0]).tensor_split([-2 * state.heads], 1)
        else:
            qkvz, ba = x.feed_each(self.projections)
        keys, values = state.key_heads * state.key_size, state.heads * state.value_size
        widths = [keys, keys, values, values]
        if self._interleaved:
            qkvz, ba = self._by_key_head(qkvz, ba)
            q, k, v, z = qkvz.split([width // state.key_heads for width in widths], 2)
            b, a = ba.chunk(2, 2)
        else:
            q, k, v, z, b, a = self._by_key_head(*qkvz.split(widths, 1), *ba.chunk(2, 1))
        return Inputs(q, k, v, z, a, b)


class Mamba2(Recurrence):
    def __init__(self, module: Any) -> None:
        sizes = module.num_heads, module.n_groups, module.ssm_state_size, module.head_dim
        norm_width = getattr(module.norm, "group_size", module.num_heads * module.head_dim)
        super().__init__(module, RecurrentState("mamba", *sizes), norm_width)
        self.projection = Projection(module.in_proj)
        if self.projection.outputs % 4:
            raise Unsupported(
                f"its Mamba layers have {module.num_heads} heads, and the kernels take multiples of 4"
            )

    def _project(self, x: Input) -> Inputs:
        state = self.cached
        keys, width = state.key_heads * state.key_size, state.heads * state.value_size
        columns = x.feed(self.projection).split([width, width, keys, keys, state.heads], 1)
        gates, values, b, c, steps = self._by_key_head(*columns)
        return Inputs(c, b, values, gates, steps)
