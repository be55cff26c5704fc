"""The core's kernels, called on tensors."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from gemcut.backend.torch.binding import bound_core, compiled_shortcut
from gemcut.core import abi, elementwise, experts, latent, plain, recurrent
from gemcut.formats.tiles import STRIP, Packed, ceil_div, fp8_row_shapes

TYPE_CODES = {getattr(torch, name): code for name, code in abi.TYPE_CODES.items()}
OVERLAP = os.environ.get("GEMCUT_DEPENDENT_LAUNCH") != "0"
SCRATCH_BYTES = 1 << 28  # the most of a weight that is expanded at a time
SMALL_PRODUCT = 1 << 23  # elements of y; this many fill any GPU with no need to split K
# Of the functions that have a header of their own, beside gemcut.h.
_ARGUMENTS: dict[str, tuple] = (
    elementwise.ARGUMENTS | experts.ARGUMENTS | latent.ARGUMENTS | plain.ARGUMENTS | recurrent.ARGUMENTS
)

Shortcut = Callable[[Tensor], Tensor | None]

# Inductor's own private calls, where this torch has them. Each saves microseconds over the public one.
_allocate = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
_current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
_capability = cache(torch.cuda.get_device_capability)


class Limits(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # the most that a block may have


@cache
def limits(index: int) -> Limits:
    gpu = torch.cuda.get_device_properties(index)
    return Limits(gpu.multi_processor_count, gpu.shared_memory_per_block_optin)  # type: ignore[attr-defined]


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def launch(kernel: str, beside: Tensor, *arguments: object) -> None:
    """Calls one of the core's functions that take a queue, on the current stream of that tensor's GPU."""
    core, index = bound_core(), beside.get_device()
    values = (address(value) if isinstance(value, Tensor) else value for value in arguments)
    function = core.declared(kernel, _ARGUMENTS[kernel]) if kernel in _ARGUMENTS else getattr(core, kernel)
    if status := function(abi.Queue(current_stream(index), index, OVERLAP), *values):
        core.fail(status, f"the {kernel} kernel")


def upload(values: Tensor, device: torch.device) -> Tensor:
    """By way of pinned memory, since a copy from any other waits for all the work that is queued."""
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)


def weight_struct(packed: Packed) -> abi.Weight:
    layout = packed.layout
    return abi.Weight(
        codes=address(packed.codes),
        scales=address(packed.scales),
        row_scales=address(packed.row_scales),
        format=abi.FORMAT_CODES[layout.format],
        n=layout.n,
        k=packed.columns,
        strip_scale_bytes=packed.scales.shape[1],
        record_bytes=layout.record_bytes,
        group=layout.group,
        block_rows=layout.block[0],
        scale_type=TYPE_CODES.get(layout.scale_dtype, 0),
        zeros_offset=STRIP * layout.scale_dtype.itemsize if layout.zeros else 0,
        divides=layout.divides,
        fits_float16=layout.fits_float16,
    )


def scratch_pieces(outputs: int, bytes_per_output: int) -> list[tuple[int, int]]:
    """Runs of outputs that each fit the scratch memory. They start on multiples of 128, as FP8 blocks do."""
    step = max(1, SCRATCH_BYTES // (bytes_per_output * 128)) * 128
    return [(first, min(first + step, outputs)) for first in range(0, outputs, step)]


def has_float32_gemm(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether torch can give the product of two 16-bit matrices in float32."""
    if dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return _capability(device) >= (8, 0)


def dense_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """By torch's GEMM, which splits K where y is small, and then adds the parts up in y's own type."""
    if x.shape[0] * weight.shape[0] >= SMALL_PRODUCT or not has_float32_gemm(x.dtype, x.device):
        return linear(x, weight, None if bias is None else bias.to(x.dtype))
    y = torch.mm(x, weight.T, out_dtype=torch.float32)
    return (y if bias is None else y.add_(bias)).to(x.dtype)


@dataclass(frozen=True)
class Fp8Rows:
    """Activations that are in E4M3 already, as `gemcut_quantize_rows` lays them out."""

    codes: Tensor
    scales: Tensor
    dtype: torch.dtype  # which they had, and a product will have

    @classmethod
    def empty(cls, like: Tensor, columns: int) -> "Fp8Rows":
        code_shape, scale_shape = fp8_row_shapes(len(like), columns)
        codes = like.new_empty(code_shape, dtype=torch.uint8)
        return cls(codes, like.new_empty(scale_shape, dtype=torch.float32), like.dtype)

    def __len__(self) -> int:
        return len(self.codes)


class NativeWeight:
    """A packed weight on a GPU. Callers have checked their arguments; x has at least one row."""

    def __init__(self, packed: Packed) -> None:
        self.packed = packed
        self.core = bound_core()
        self.struct = weight_struct(packed)
        self.index = packed.codes.get_device()
        self.n, self.k = packed.layout.n, packed.layout.k
        self.takes_x_as_is = packed.order is None and self.k % 8 == 0
        self.schedule, self.tiling = abi.Schedule(), abi.Tiling()  # empty, except for tuning
        # Kernels read weights before the previous kernel ends, and the first one's may be writing them.
        self.overlap = False

    def queue(self) -> abi.Queue:
        queue = abi.Queue(current_stream(self.index), self.index, self.overlap)
        self.overlap = OVERLAP
        return queue

    def decode(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._multiply("decode", x, bias)

    def tiled(self, x: Tensor, bias: Tensor | None, invariant: bool = False) -> Tensor:
        y, x = x.new_empty((*x.shape[:-1], self.n)), self.arrange(x)
        call = self._call(x, bias, invariant)
        if self.core.complete_tiling(call).split > 1:
            self._launch("tiled_split", call, x, self._split_scratch(call), y)
        else:
            self._launch("tiled", call, x, y)
        return y

    def tiled_tiling(self, x: Tensor, invariant: bool = False) -> abi.Tiling:
        """How the tiled kernel would spread this matrix over the GPU."""
        return self.core.complete_tiling(self._call(x, None, invariant))

    def wgmma(self, x: Tensor, bias: Tensor | None, invariant: bool = False) -> Tensor:
        return self._multiply("wgmma", x, bias, invariant)

    def decode_into(self, y: Tensor, x: Tensor, bias: Tensor | None, fusion: abi.Fusion) -> None:
        x = self.arrange(x)
        call = self._call(x, bias)
        call.fusion = fusion
        self._launch("decode", call, x, y)

    def w8a8(self, x: Tensor, bias: Tensor | None, row_scale: bool = False) -> Tensor:
        return self._multiply_in_fp8("w8a8", x, bias, row_scale)

    def w8a8_of(self, x: Fp8Rows, bias: Tensor | None) -> Tensor:
        y = self._matrix(len(x), self.n, x.dtype)
        call = self._call(torch.empty_like(x.codes, dtype=x.dtype, device="meta"), bias)
        self._launch("w8a8", call, x.codes, x.scales, y)
        return y

    def w4a8(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._multiply_in_fp8("w4a8", x, bias, row_scale=True)

    def quantize_rows(self, x: Tensor, row_scale: bool = False) -> tuple[Tensor, Tensor]:
        """x in E4M3 and its scales, laid out as gemcut.h describes."""
        x = self.arrange(x)
        return self._quantize(self.queue(), self._call(x, None), x.data_ptr(), row_scale)

    def _quantize(self, queue: abi.Queue, call: abi.Matmul, x: int, row_scale: bool) -> tuple[Tensor, Tensor]:
        code_shape, scale_shape = fp8_row_shapes(call.m, call.x_columns)
        codes, scales = self._matrix(*code_shape, torch.uint8), self._matrix(*scale_shape, torch.float32)
        source = x, call.type, call.m, call.x_stride, call.x_columns
        if status := self.core.quantize_rows(queue, *source, row_scale, codes.data_ptr(), scales.data_ptr()):
            self.core.fail(status, "the quantising kernel")
        return codes, scales

    def _split_scratch(self, call: abi.Matmul) -> Tensor:
        return self._matrix(call.tiling.split * call.m, ceil_div(self.n, STRIP) * STRIP, torch.float32)

    def _multiply(self, kernel: str, x: Tensor, bias: Tensor | None, invariant: bool = False) -> Tensor:
        y, x = x.new_empty((*x.shape[:-1], self.n)), self.arrange(x)
        self._launch(kernel, self._call(x, bias, invariant), x, y)
        return y

    def _multiply_in_fp8(self, kernel: str, x: Tensor, bias: Tensor | None, row_scale: bool) -> Tensor:
        y, x = x.new_empty((*x.shape[:-1], self.n)), self.arrange(x)
        call = self._call(x, bias)
        self._launch(kernel, call, *self._quantize(self.queue(), call, x.data_ptr(), row_scale), y)
        return y

    def _launch(self, kernel: str, call: abi.Matmul, *tensors: Tensor) -> None:
        queue = self.queue()
        call.overlap = queue.overlap
        if status := getattr(self.core, kernel)(call.address, *map(address, tensors), queue.stream):
            self.core.fail(status, f"the {kernel} kernel")

    def shortcut(
        self, like: Tensor, bias: Tensor | None, kernel: str, invariant: bool = False, row_scale: bool = False
    ) -> Shortcut | None:
        """A launcher with its call struct prepared, for this bias and for inputs of this shape and type.

        The GPU needs about 5 us for a small layer, so an eager model waits for every line of this.
        """
        if not self.takes_x_as_is:
            return None
        call = self._call(like.new_empty((like.numel() // self.k, self.k), device="meta"), bias, invariant)
        shape, dtype, index = (*like.shape[:-1], self.n), like.dtype, self.index
        if kernel in ("w8a8", "w4a8"):
            launch = self._quantizing_launch(kernel, call, row_scale or kernel == "w4a8")
        elif kernel == "tiled" and self.core.complete_tiling(call).split > 1:
            launch = self._splitting_launch(call)
        elif compiled := compiled_shortcut(kernel, call, shape):
            return compiled
        else:
            launch = getattr(self.core, kernel)
        strides = torch.empty(shape, device="meta").stride()
        fail, call_address = self.core.fail, call.address

        def run(x: Tensor, keep_alive: abi.Matmul = call) -> Tensor | None:
            x_address = x.data_ptr()
            if x_address % 16 or not x.is_contiguous():
                return None
            if _allocate and _current_device() == index:
                y = _allocate(shape, strides, dtype)
            else:
                y = x.new_empty(shape)
            if status := launch(call_address, x_address, y.data_ptr(), current_stream(index)):
                fail(status, f"the {kernel} kernel")
            return y

        return run

    def _quantizing_launch(
        self, kernel: str, call: abi.Matmul, row_scale: bool
    ) -> Callable[[int, int, int, int], int]:
        """A kernel that takes x in FP8, with the arguments of the other matmuls."""
        multiply = getattr(self.core, kernel)

        def launch(call_address: int, x: int, y: int, stream: int) -> int:
            codes, scales = self._quantize(abi.Queue(stream, self.index, OVERLAP), call, x, row_scale)
            return multiply(call_address, codes.data_ptr(), scales.data_ptr(), y, stream)

        return launch

    def _splitting_launch(self, call: abi.Matmul) -> Callable[[int, int, int, int], int]:
        """The same for the tiled kernel with split-K."""

        def launch(call_address: int, x: int, y: int, stream: int) -> int:
            scratch = self._split_scratch(call)
            return self.core.tiled_split(call_address, x, scratch.data_ptr(), y, stream)

        return launch

    def _matrix(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        if _allocate and _current_device() == self.index:
            return _allocate((rows, columns), (columns, 1), dtype)
        return self.packed.codes.new_empty((rows, columns), dtype=dtype)

    def _call(self, x: Tensor, bias: Tensor | None, invariant: bool = False) -> abi.Matmul:
        return abi.Matmul(
            weight=self.struct,
            schedule=self.schedule,
            tiling=self.tiling,
            bias=address(bias),
            bias_type=0 if bias is None else TYPE_CODES[bias.dtype],
            m=len(x),
            x_stride=x.stride(0),
            x_columns=x.shape[1],
            type=TYPE_CODES[x.dtype],
            device=self.index,
            overlap=OVERLAP,
            invariant=invariant,
        )

    def dequantize_and_multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        shape, x = (*x.shape[:-1], self.n), self.arrange(x).contiguous()  # cuBLAS faults on huge strides
        pieces = self.pieces(x.dtype)
        if len(pieces) == 1:
            return dense_product(x, self.dequantize(0, self.n, x.dtype, x.shape[1]), bias).view(shape)
        y = x.new_empty(len(x), self.n)
        for first, end in pieces:
            weight = self.dequantize(first, end, x.dtype, x.shape[1])
            y[:, first:end] = dense_product(x, weight, None if bias is None else bias[first:end])
            del weight  # before the next piece is made
        return y.view(shape)

    def pieces(self, dtype: torch.dtype) -> list[tuple[int, int]]:
        """Runs of outputs, each of which fits the scratch memory when expanded."""
        return scratch_pieces(self.n, self.struct.k * dtype.itemsize)

    def dequantize(self, first: int, end: int, dtype: torch.dtype, columns: int) -> Tensor:
        """The outputs from `first`, a multiple of 16, with their columns in the order of an arranged x."""
        strips, shape = ceil_div(end - first, STRIP), (end - first, columns)
        out = self._matrix(strips * STRIP, self.struct.k, dtype)
        status = self.core.dequantize(
            self.queue(), self.struct, first // STRIP, strips, TYPE_CODES[dtype], address(out)
        )
        if status:
            self.core.fail(status, "the dequantising kernel")
        return out if out.shape == shape else out[: shape[0], : shape[1]]

    def arrange(self, x: Tensor) -> Tensor:
        """x as a matrix with aligned rows, and its columns in the weight's order."""
        x, order = x.reshape(-1, self.k), self.packed.order
        whole_rows = x.stride(1) == 1 and x.stride(0) >= self.k
        if self.takes_x_as_is and whole_rows and x.stride(0) % 8 == 0 and x.data_ptr() % 16 == 0:
            return x
        out = x.new_empty((len(x), ceil_div(self.k, 8) * 8 if order is None else len(order)))
        status = self.core.gather(
            self.queue(), address(x), *x.stride(), self.k, address(order), address(out), *out.shape
        )
        if status:
            self.core.fail(status, "the gathering kernel")
        return out
