"""Paged attention, as the reference and as the kernels, against dense attention in float64."""

import pytest
import torch
from engine_ops import check_attention, has_wgmma, variant
from reference import BF16, FP16

from gemcut.backend.torch.ops import attention
from gemcut.backend.torch.ops.attention import Sharpening
from gemcut.routing.attention import WGMMA_HEAD_SIZE, prefill_method
from gemcut.routing.devices import named_gpu
from gemcut.routing.policy import Policy

# Prompts, decoding, and both at once, across the edges of pages, tiles and spans.
STEPS = [(200, 1, 15, 64), (1, 1, 1, 1), (140, 1, 1, 0), (1, 31, 1, 2), (1, 1, 1, 1)]
VARIANTS = {
    "llama": lambda: variant(8, 2, 128),
    "window": lambda: variant(9, 3, 64, window=70),
    "window-of-one": lambda: variant(4, 4, 128, window=1, normed=True),
    "window-of-a-page": lambda: variant(2, 1, 128, window=16),
    "wide-group": lambda: variant(22, 2, 64, rotary=0, normed=True),
    "sinks": lambda: variant(8, 1, 64, window=128, sinks=True),
    "soft-cap": lambda: variant(4, 2, 256, soft_cap=2.0, normed=True),
    "quarter-rotated": lambda: variant(6, 1, 256, rotary=64),
    "interleaved": lambda: variant(7, 1, 128, rotary=64, interleaved=True),
    "heads-of-512": lambda: variant(4, 1, 512, rotary=128, normed=True, sinks=True, window=100),
    "padded-96": lambda: variant(3, 3, 96, normed=True),
    "padded-24": lambda: variant(4, 2, 24, rotary=12),
    "padded-320": lambda: variant(2, 2, 320),
    "gated": lambda: variant(6, 2, 256, rotary=64, normed=True, gated=True),
    "gated-and-padded": lambda: variant(3, 1, 40, gated=True),
    "keys-as-values": lambda: variant(16, 1, 512, normed="all", keys_are_values=True),
    "borrowed-pages": lambda: variant(4, 2, 128, normed="all", window=70, borrows=True),
    "sharpened": lambda: variant(4, 2, 128, sharpening=Sharpening(0.1, 100)),
    "sharpened-a-token-early": lambda: variant(4, 2, 128, sharpening=Sharpening(0.3, 3, lead=1)),
    "chunks": lambda: variant(10, 2, 128, window=70, chunked=True),
    "chunks-of-a-page": lambda: variant(4, 2, 64, window=16, chunked=True),
}


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant(device, dtype, name):
    check_attention(device, dtype, VARIANTS[name](), STEPS)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    "name", [name for name, make in VARIANTS.items() if make().head_size <= WGMMA_HEAD_SIZE]
)
def test_every_variant_by_wgmma(dtype, name):
    if not has_wgmma():
        pytest.skip("needs Hopper's own code")
    check_attention("cuda", dtype, VARIANTS[name](), [*STEPS, (700, 0, 0, 0)], prefill="prefill_wgmma")


def test_wgmma_is_chosen_where_it_can_run():
    def chosen(gpu, size=128, fp8=False):
        return prefill_method(size, fp8, named_gpu(gpu), Policy()).call

    assert chosen("h100") == chosen("h100", 256) == "prefill_wgmma"
    assert chosen("a100") == chosen("h100", 512) == chosen("h100", fp8=True) == "prefill"


@pytest.mark.parametrize(
    ("dtype", "size"), [(BF16, 64), (BF16, 128), (FP16, 128), (FP16, 256), (BF16, 512)], ids=str
)
def test_an_fp8_cache(device, dtype, size):
    settings = variant(
        4, 2, size, key_scale=2**-6, value_scale=2**-5, sinks=True, soft_cap=20.0 * (size > 128)
    )
    check_attention(device, dtype, settings, STEPS, fp8=True)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 1000])
@pytest.mark.parametrize("lengths", [(2303,), (1500, 0, 17), (700, 1100, *range(1, 90))], ids=len)
def test_split_kv_gives_the_same_bits_each_time(lengths, window):
    def run():
        torch.manual_seed(0)
        return check_attention(
            "cuda", BF16, variant(8, 2, 128, window=window), [lengths, *[(1,) * len(lengths)] * 2]
        )

    assert all(map(torch.equal, run(), run()))


@pytest.mark.gpu
@pytest.mark.parametrize("length", [3, 70, 255, 260, 1020, 1030])
@pytest.mark.parametrize(("heads", "size"), [(13, 512), (7, 128)])
def test_spare_blocks_share_the_heads_of_one_short_sequence(heads, size, length):
    check_attention("cuda", BF16, variant(heads, 1, size, normed=True, sinks=True), [(length,), *[(1,)] * 3])


def test_every_split_has_counters_and_work():
    for blocks in (1, 8, 66, 67, 256, attention.COUNTERS, attention.COUNTERS + 1, 1 << 20):
        shares, least_pages = attention.split_kv(blocks, 1000 if blocks > 256 else 132)
        assert 1 <= shares <= attention.MOST_SHARES and least_pages >= 1
        assert shares == 1 or blocks <= attention.COUNTERS
