"""The routes through cuBLASLt and CUTLASS, called on tensors. Each gives x W^T + bias.

Callers have checked their arguments, and x has at least one row. Every scratch buffer comes from torch's
allocator for the one call, so calls may overlap and may be captured.
"""

from functools import cache, partial
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from gemcut.backend.torch.ops.native import TYPE_CODES, NativeWeight, address, current_stream, scratch_pieces
from gemcut.backend.torch.selfcheck import check_matmul
from gemcut.core import abi, vendor
from gemcut.core import cublaslt as lt
from gemcut.core.cublaslt import Scaling
from gemcut.core.locate import load_core
from gemcut.errors import CoreError
from gemcut.formats.base import dtype_name
from gemcut.formats.fp8 import BLOCK, E4M3
from gemcut.formats.nvfp4 import GROUP
from gemcut.formats.tiles import STRIP, Packed, ceil_div, pad_to

_TYPE_NAMES = {dtype: dtype_name(dtype) for dtype in (torch.float16, torch.bfloat16, torch.float32, E4M3)}


# ---- Dense weights


def cublaslt(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, weight, y = _dense_operands(x, weight)
    _lt_matmul(rows, weight, _vector(bias, x.dtype), y.view(len(rows), -1))
    return y


def cutlass_sm80(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _cutlass_dense("cutlass_dense_sm80", x, weight, bias)


def cutlass_sm90(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _cutlass_dense("cutlass_dense_sm90", x, weight, bias)


def _cutlass_dense(kernel: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, weight, y = _dense_operands(x, weight)
    bias, (n, k) = _vector(bias, x.dtype), weight.shape
    product = vendor.Product(address(bias), address(y), n, len(rows), n, k, TYPE_CODES[x.dtype])
    _launch(kernel, y, product, address(rows), k, address(weight))
    return y


def _dense_operands(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    n, k = weight.shape
    return _aligned(x.reshape(-1, k)), _aligned(weight), x.new_empty((*x.shape[:-1], n))


# ---- FP8 weights


def cublaslt_fp8(native: NativeWeight, x: Tensor, bias: Tensor | None) -> Tensor:
    """x becomes E4M3, with a scale for each 128 inputs if the weight has them, and else one for each row."""
    packed, m = native.packed, x.numel() // native.k
    blocked = packed.row_scales is None
    codes, x_scales = native.quantize_rows(x, not blocked)
    codes = pad_to(codes, 4, 1).view(E4M3)  # cuBLASLt takes scales for multiples of 4 rows
    y, bias = _padded_result(native, x, len(codes), bias)
    scaled_by_library = blocked or _has_vector_scales(native.index)
    x_scaling = Scaling.ROW_BY_128 if blocked else Scaling.ROW

    k = codes.shape[1]
    for outputs in _pieces(native, k if scaled_by_library else k + len(codes) * torch.float32.itemsize):
        part, bias_part = y[:, outputs], None if bias is None else bias[outputs]
        weight = fp8_rows(native, outputs, k)
        weight_scaling, weight_scales = fp8_scales(packed, outputs)
        if scaled_by_library:
            _lt_matmul(codes, weight, bias_part, part, (x_scaling, weight_scaling), (x_scales, weight_scales))
        else:
            sums = torch.empty_like(part, dtype=torch.float32, memory_format=torch.contiguous_format)
            _lt_matmul(codes, weight, None, sums)
            sums.mul_(weight_scales).mul_(x_scales[0, :, None])
            part.copy_(sums if bias_part is None else sums.add_(bias_part))
            del sums
        del weight  # before the next piece is made
    return y[:m, : native.n].contiguous().view(*x.shape[:-1], native.n)


def fp8_rows(native: NativeWeight, outputs: slice, columns: int) -> Tensor:
    rows = native.packed.codes.new_empty((outputs.stop - outputs.start, columns), dtype=E4M3)
    _launch("fp8_rows", rows, native.struct, *_strips(outputs), columns, address(rows))
    return rows


def fp8_scales(packed: Packed, outputs: slice) -> tuple[Scaling, Tensor]:
    """The scales of those outputs, unchanged, in the coarsest of cuBLASLt's layouts that holds them."""
    if packed.row_scales is not None:
        return Scaling.ROW, packed.row_scales.view(torch.float32).view(-1)[outputs]
    # A strip's records are padded to 16 bytes, just as cuBLASLt pads a row of blocks.
    records = packed.scales.view(torch.float32)[outputs.start // STRIP : outputs.stop // STRIP]
    layout = packed.layout
    if layout.block[0] % BLOCK == 0 or layout.block[0] >= layout.n:
        return Scaling.BLOCK_128, records[:: BLOCK // STRIP].contiguous()
    along_k = records.T[: ceil_div(layout.k, BLOCK), :, None]
    return Scaling.ROW_BY_128, along_k.expand(-1, -1, STRIP).contiguous().flatten(1)


@cache
def _has_vector_scales(device: int) -> bool:
    return torch.cuda.get_device_capability(device) == (9, 0) and lt.version() >= lt.VECTOR_SCALES_VERSION


# ---- NVFP4 weights


class Nvfp4Matrix(NamedTuple):
    """The tensors of a gemcut_nvfp4_matrix."""

    codes: Tensor
    scales: Tensor
    factors: Tensor

    @classmethod
    def empty(cls, rows: int, native: NativeWeight) -> Self:
        new, k = native.packed.codes.new_empty, native.struct.k
        scales = new(ceil_div(rows, BLOCK) * BLOCK * k // GROUP)
        return cls(new((rows, k // 2)), scales, new(rows, dtype=torch.float32))

    def struct(self) -> vendor.Nvfp4Matrix:
        return vendor.Nvfp4Matrix(*map(address, self))


def cutlass_nvfp4_sm100(native: NativeWeight, x: Tensor, bias: Tensor | None) -> Tensor:
    _check_nvfp4("cutlass_nvfp4_sm100", x.dtype, x.device)
    return _cutlass_nvfp4("cutlass_nvfp4_sm100", native, x, bias)


def cutlass_nvfp4_sm120(native: NativeWeight, x: Tensor, bias: Tensor | None) -> Tensor:
    _check_nvfp4("cutlass_nvfp4_sm120", x.dtype, x.device)
    return _cutlass_nvfp4("cutlass_nvfp4_sm120", native, x, bias)


def nvfp4_rows(native: NativeWeight, outputs: slice) -> Nvfp4Matrix:
    matrix = Nvfp4Matrix.empty(outputs.stop - outputs.start, native)
    _launch("nvfp4_rows", matrix.codes, native.struct, *_strips(outputs), matrix.struct())
    return matrix


def nvfp4_quantize(native: NativeWeight, x: Tensor) -> Nvfp4Matrix:
    x = native.arrange(x)
    (m, columns), matrix = x.shape, Nvfp4Matrix.empty(len(x), native)
    source = address(x), TYPE_CODES[x.dtype], x.stride(0), columns
    _launch("nvfp4_quantize", x, *source, m, native.struct.k, matrix.struct())
    return matrix


def _cutlass_nvfp4(kernel: str, native: NativeWeight, x: Tensor, bias: Tensor | None) -> Tensor:
    rows, k = nvfp4_quantize(native, x), native.struct.k
    y, bias = _padded_result(native, x, len(rows.codes), bias)
    for outputs in _pieces(native, k // 2 + k // GROUP):
        _nvfp4_matmul(
            kernel, rows, nvfp4_rows(native, outputs), None if bias is None else bias[outputs], y[:, outputs]
        )
    return y[:, : native.n].contiguous().view(*x.shape[:-1], native.n)


def _nvfp4_matmul(kernel: str, x: Nvfp4Matrix, weight: Nvfp4Matrix, bias: Tensor | None, y: Tensor) -> None:
    k = 2 * x.codes.shape[1]
    product = vendor.Product(address(bias), address(y), y.stride(0), *y.shape, k, TYPE_CODES[y.dtype])
    _launch(kernel, y, product, x.struct(), weight.struct())


@cache
def _check_nvfp4(kernel: str, dtype: torch.dtype, device: torch.device) -> None:
    if torch.cuda.is_current_stream_capturing():
        raise CoreError(
            f"the {kernel} kernel checks itself before its first use, which a CUDA graph cannot capture; "
            "call the layer once before capturing"
        )
    try:
        check_matmul(partial(_cutlass_nvfp4, kernel), "nvfp4", dtype, device)
    except CoreError as error:
        raise CoreError(
            f"{error}. Without the GEMCUT_CUTLASS_NVFP4_* variables no layer uses {kernel}"
        ) from error


# ---- Shared


def _aligned(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % lt.ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _vector(bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if bias is None else _aligned(bias.to(dtype))


def _padded_result(
    native: NativeWeight, x: Tensor, m: int, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """An empty result and its bias, both of whole strips."""
    extra = -native.n % STRIP
    bias = pad(bias, (0, extra)) if extra and bias is not None else bias
    return x.new_empty((m, native.n + extra)), _vector(bias, x.dtype)


def _pieces(native: NativeWeight, bytes_per_output: int) -> list[slice]:
    """Of whole strips."""
    return [slice(*run) for run in scratch_pieces(len(native.packed.codes) * STRIP, bytes_per_output)]


def _strips(outputs: slice) -> tuple[int, int]:
    return outputs.start // STRIP, (outputs.stop - outputs.start) // STRIP


def _launch(kernel: str, beside: Tensor, *arguments: object) -> None:
    index = beside.get_device()
    vendor.launch(load_core(), kernel, abi.Queue(current_stream(index), index), *arguments)


def _lt_matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    y: Tensor,
    scaling: tuple[Scaling, Scaling] = (Scaling.NONE, Scaling.NONE),
    scales: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:
    """x and the weight are contiguous. The two pairs are x's, then the weight's."""
    index, (n, k) = y.get_device(), weight.shape
    types = _TYPE_NAMES[x.dtype], _TYPE_NAMES[y.dtype]
    problem = lt.Problem(index, len(x), n, k, y.stride(0), *types, bias is not None, *scaling)
    with torch.cuda.device(index):
        plan = lt.plans.get(problem)
        size = plan.prepare(address(bias), address(scales[0]), address(scales[1]))
        workspace = y.new_empty(size, dtype=torch.uint8) if size else None
        plan.run(x.data_ptr(), weight.data_ptr(), y.data_ptr(), address(workspace), current_stream(index))
