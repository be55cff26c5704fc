"""The sizes at which one kernel overtakes another."""

import math

from gemcut.availability.table import Rates


def decode_rows(hopper: bool) -> int:
    """Up to here the decode kernel is the fastest. It reads the weights again for every 16 rows."""
    return 8 if hopper else 16


# Above this FP8 weights meet FP8 activations, where the GPU has `wgmma`.
W8A16_ROWS = 32
# But not in a layer with this few inputs, where quantising x costs about what the faster product saves.
W8A16_INPUTS = 512
# From here activations="fp8" gives 4-bit weights FP8 activations. With fewer rows, unpacking the weights
# takes longer than the 16-bit products do. A power of two, as `row_class` needs.
W4A8_ROWS = 256
# From here the engine's norm and gate write FP8 for `w8a8` themselves. With fewer rows that gains nothing.
FUSED_FP8_ROWS = 256
# Up to here the fused decoding step keeps the decode kernel, whose epilogue spares it three launches a block.
FUSED_ROWS = 16


# Cycles of a tensor core for one m16n8k16 product, on an H200: the fewest that `mma.sync` takes, where a
# newer instruction is faster, and what `tiled` spends beside it on unpacking and loads.
_MMA_SYNC_CYCLES, _TILED_CYCLES = 10, 3
_NEWER_CYCLES = 7  # a published rate that needs fewer is a newer instruction's
_MMA_FLOP = 2 * 16 * 8 * 16
_EXPANDING_BYTES = 2.5 / 0.85  # for a weight: its code and its 16 bits, at 85% of the published bandwidth


def expanding_rows(rates: Rates) -> int:
    """From here on, expanding the weight for cuBLAS should beat `tiled`. It is a power of two, rounded up."""
    core_cycles = 4 * rates.multiprocessors * rates.mhz * 1e6  # in a second
    dense_cycles = _MMA_FLOP * core_cycles / (rates.tensor_tflops * 1e12)
    tiled_cycles = (dense_cycles if dense_cycles > _NEWER_CYCLES else _MMA_SYNC_CYCLES) + _TILED_CYCLES
    saved = (tiled_cycles - dense_cycles) / core_cycles * 2 / _MMA_FLOP  # seconds, for a weight and a row
    rows = _EXPANDING_BYTES / (rates.gb_per_s * 1e9) / saved
    return 1 << math.ceil(math.log2(max(rows, 256)))  # with fewer, cuBLAS too would wait for memory
