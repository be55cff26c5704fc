"""The core's kernels, called on tensors."""

import os
from functools import cache

import torch
from torch import Tensor

from gemcut.core import abi
from gemcut.core.locate import load_core
from gemcut.errors import CoreError
from gemcut.formats.tiles import STRIP, Packed, ceil_div
from gemcut.routing.devices import CPU, TESTED, Device

TYPE_CODES = {getattr(torch, name): code for name, code in abi.TYPE_CODES.items()}
OVERLAP = os.environ.get("GEMCUT_DEPENDENT_LAUNCH") != "0"
SCRATCH_BYTES = 1 << 28  # the most of a weight that is expanded at a time

# The private call takes 0.1 us, and the public one 6.
current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


@cache
def describe(device: torch.device) -> Device:
    """The device as the rules see it. For a GPU this loads the core, and builds it if need be."""
    if device.type == "cpu":
        return CPU
    if device.type != "cuda" or torch.version.hip:
        return Device(device.type)
    name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    try:
        code = divmod(load_core().architecture(device.index), 10)
    except CoreError as error:
        return Device(name, capability, no_core=str(error))
    return Device(name, code, tested=capability == TESTED)


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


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
        scale_type=TYPE_CODES.get(layout.scale_dtype, 0),
        zeros_offset=STRIP * layout.scale_dtype.itemsize if layout.zeros else 0,
        divides=layout.divides,
    )


class NativeWeight:
    """A packed weight on a GPU. Callers have checked their arguments; x has at least one row."""

    def __init__(self, packed: Packed) -> None:
        self.packed = packed
        self.core = load_core()
        self.struct = weight_struct(packed)
        self.index = packed.codes.get_device()
        self.n, self.k = packed.layout.n, packed.layout.k
        self.takes_x_as_is = packed.order is None and self.k % 8 == 0
        self.schedule: abi.Schedule | None = None  # set only when tuning
        # Kernels read weights before the previous kernel ends, and the first one's may be writing them.
        self.overlap = False

    def queue(self) -> abi.Queue:
        queue = abi.Queue(current_stream(self.index), self.index, self.overlap)
        self.overlap = OVERLAP
        return queue

    def decode(self, x: Tensor, bias: Tensor | None, rows: int) -> Tensor:
        y = x.new_empty((*x.shape[:-1], self.n))
        stride = columns = self.k
        if not (self.takes_x_as_is and x.is_contiguous() and x.data_ptr() % 16 == 0):
            x = self.arrange(x)
            stride, columns = x.stride(0), x.shape[1]
        bias_address, bias_type = (None, 0) if bias is None else (bias.data_ptr(), TYPE_CODES[bias.dtype])
        status = self.core.decode(
            self.queue(), self.struct, TYPE_CODES[x.dtype], x.data_ptr(), stride, columns,
            bias_address, bias_type, y.data_ptr(), rows, self.schedule,
        )  # fmt: skip
        if status:
            self.core.fail(status, "the decode kernel")
        return y

    def dequantize_and_multiply(self, x: Tensor, bias: Tensor | None, rows: int) -> Tensor:
        y = x.new_empty((*x.shape[:-1], self.n))
        x, flat = self.arrange(x), y.view(rows, self.n)
        step = max(1, SCRATCH_BYTES // (self.struct.k * x.element_size() * 128)) * 128
        for first in range(0, self.n, step):
            outputs = slice(first, min(first + step, self.n))
            weight = self.dequantize(outputs, x.dtype)[:, : x.shape[1]]
            if bias is None:
                torch.mm(x, weight.T, out=flat[:, outputs])
            else:
                torch.addmm(bias[outputs].to(x.dtype), x, weight.T, out=flat[:, outputs])
            del weight  # so that the next part takes its place
        return y

    def dequantize(self, outputs: slice, dtype: torch.dtype) -> Tensor:
        """Those outputs' stored columns. They start at a multiple of 16."""
        count = outputs.stop - outputs.start
        strips = ceil_div(count, STRIP)
        out = self.packed.codes.new_empty((strips * STRIP, self.struct.k), dtype=dtype)
        first = outputs.start // STRIP
        status = self.core.dequantize(self.queue(), self.struct, first, strips, TYPE_CODES[dtype], address(out))
        if status:
            self.core.fail(status, "the dequantising kernel")
        return out[:count]

    def arrange(self, x: Tensor) -> Tensor:
        """x as a matrix with aligned rows, and its columns in the weight's order."""
        x, order = x.reshape(-1, self.k), self.packed.order
        if self.takes_x_as_is and x.stride(1) == 1 and x.stride(0) % 8 == 0 and x.data_ptr() % 16 == 0:
            return x
        out = x.new_empty((len(x), ceil_div(self.k, 8) * 8 if order is None else len(order)))
        status = self.core.gather(
            self.queue(), address(x), *x.stride(), self.k, address(order), address(out), *out.shape
        )
        if status:
            self.core.fail(status, "the gathering kernel")
        return out
