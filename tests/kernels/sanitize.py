"""A short run through every kernel and branch, for compute-sanitizer (see docs/internals/releasing.md).

Arguments name some of its parts, which can then run side by side.
"""

import itertools
import sys

import torch
from engine_ops import check_attention, check_epilogues, check_fp8_results, check_sampling, has_wgmma, variant
from expert_ops import ACTIVATIONS, Block, check_mixture, check_router
from mixer_ops import (
    check_junction,
    check_latent,
    check_recurrence,
    check_up_projection,
    latent_variant,
    recurrent_layer,
)
from reference import BF16, FP16, KINDS, assert_matches
from tilings import W4A8, W8A8, WGMMA, tiled_tilings, tilings

from gemcut import formats
from gemcut.backend.torch.ops import fused, native
from gemcut.backend.torch.ops.attention import Sharpening
from gemcut.backend.torch.ops.experts import Selection
from gemcut.backend.torch.ops.plain import PlainWeights
from gemcut.backend.torch.ops.sampling import Sampling
from gemcut.core.abi import Schedule
from gemcut.models.calibration import kernel as gptq_kernel

SHAPES = [(1, 1, 1), (17, 65, 9), (72, 1216, 3), (40, 200, 130), (330, 2100, 16)]


def check(y, x, weight, bias=None):
    assert_matches(y.cpu(), x.cpu(), weight.dequantize(), None if bias is None else bias.cpu())


def problem(kind, n, k, rows, dtype):
    weight, bias, x = KINDS[kind](n, k), torch.randn(n), torch.randn(rows, k).to(dtype)
    return weight, native.NativeWeight(formats.pack(weight).map(torch.Tensor.cuda)), x.cuda(), bias.cuda()


def portable_kernels():
    kinds = ["int4", "int4-g64-zeros", "int4-g32-zeros-fp32", "int4-row-zeros", "int4-act-order"]
    for kind in [*kinds, "fp8-block", "fp8-tensor", "nvfp4", "mxfp4", "nf4", "int8", "int8-g64-zeros-fp32"]:
        for sizes, dtype in zip(SHAPES, itertools.cycle([BF16, FP16])):
            weight, kernels, x, bias = problem(kind, *sizes, dtype)
            for kernel in (kernels.decode, kernels.tiled, kernels.dequantize_and_multiply):
                check(kernel(x, bias), x, weight, bias)
        check(kernels.tiled(x, bias, invariant=True), x, weight, bias)
        # Few blocks and shallow rings, so that passes repeat and the rings wrap.
        spreads = [(1, 1), (3, 2 if kernels.core.architecture(0) >= 90 else 1)]  # a split needs clusters
        for (clusters, split), rows in itertools.product(spreads, [2, 16]):
            kernels.schedule = Schedule(clusters, split, slots=2, stages=2, in_flight=2)
            check(kernels.decode(x[:rows], None), x[:rows], weight)
    for kind in ("nvfp4", "fp8-block"):
        weight, kernels, x, bias = problem(kind, 275, 1480, 133, BF16)
        for _ in tiled_tilings(kernels, BF16):
            check(kernels.tiled(x, bias), x, weight, bias)


def hopper_kernels():
    """Each patch once, with each way to spread it, and the kinds of weight in turn."""
    if not has_wgmma():
        return
    kinds = itertools.cycle(
        ["int4-g64-zeros", "fp8-block", "nvfp4", "int4-g32-zeros-fp32", "mxfp4", "nf4", "int8"]
    )
    dtypes, widths = itertools.cycle([BF16, FP16, FP16]), itertools.cycle([8, 8, 3])
    for patch in WGMMA:
        rows, n = patch[0] + 5, patch[1] + next(widths)
        weight, kernels, x, bias = problem(next(kinds), n, 832, rows, next(dtypes))
        for kernels.tiling in tilings([patch], rows, n):
            check(kernels.wgmma(x, bias), x, weight, bias)
    for patch, row_scale in zip(W8A8, itertools.cycle([False, True])):
        rows, n = patch[0] + 5, patch[1] + next(widths)
        weight, kernels, x, bias = problem(
            "fp8-channel" if row_scale else "fp8-block", n, 832, rows, next(dtypes)
        )
        exact = x.cpu().float() @ weight.dequantize().T + bias.cpu()
        for kernels.tiling in tilings([patch], rows, n):
            assert (kernels.w8a8(x, bias, row_scale).cpu() - exact).norm() < 4e-2 * exact.norm()
    for patch, kind in zip(
        W4A8, ["int4", "int4-g64-zeros", "int4-g32-fp32", "nf4", "nvfp4", "mxfp4"], strict=True
    ):
        rows, n = patch[0] + 5, patch[1] + next(widths)
        weight, kernels, x, bias = problem(kind, n, 832, rows, next(dtypes))
        exact = x.cpu().float() @ weight.dequantize().T + bias.cpu()
        for kernels.tiling in tilings([patch], rows, n, x_is_fp8=True):
            assert (kernels.w4a8(x, bias).cpu() - exact).norm() < 5e-2 * exact.norm()


def epilogues():
    for sizes in [(1, 576, 1552, 0), (13, 576, 208, 16), (21, 1024, 512, 8), (261, 64, 48, 24)]:
        check_epilogues("cuda", BF16, "int4-g64-zeros", *sizes)
    check_fp8_results(BF16, 5, 384)
    _, kernels, x, _ = problem("int4", 16, 16520, 3, BF16)
    kernels.quantize_rows(x, row_scale=True)


def experts():
    for kind, hidden, width, gated in [("int4-g64-zeros", 1400, 40, True), ("fp8-block", 72, 1099, False)]:
        block = Block("cuda", kind, 3, hidden, width, ACTIVATIONS[-1], gated, BF16)
        for kernel in [
            "by_token",
            "grouped",
            "grouped_wgmma",
            "grouped_w8a8" if "fp8" in kind else "grouped_w4a8",
        ]:
            for tokens in [2] if kernel == "by_token" else [20, 300]:
                block.check_kernel(kernel, *block.inputs(tokens, 2, BF16, "some none"))
    check_router("cuda", BF16, 35, 520, 40, Selection(4, groups=4, top_groups=2), FP16, True)
    check_mixture("by_logits", "int4", BF16, 3, 256, 128, 9, Selection(2), "int4-zeros-fp16")
    check_mixture("grouped_wgmma", "int4", BF16, 40, 192, 80, 9, Selection(2), "result")


def plain_layers():
    for rows in (3, 11):
        matrices, x = (
            tuple(torch.randn(n, 2312).to("cuda", BF16) for n in (21, 7)),
            torch.randn(rows, 2312).to(BF16),
        )
        y = fused.multiply(PlainWeights(matrices, None), x.cuda())
        assert_matches(y.cpu(), x, torch.cat(matrices).cpu().float(), None)


def attention():
    steps = [(300, 1, 15), (1, 1, 1), (20, 1, 1)]
    for dtype, settings, fp8 in [
        (BF16, variant(20, 2, 128, normed=True), False),
        (FP16, variant(3, 1, 40, rotary=20, window=70, sinks=True), False),
        (BF16, variant(2, 1, 256, soft_cap=5.0), False),
        (FP16, variant(7, 1, 512, window=150), False),
        (BF16, variant(2, 1, 64, interleaved=True), True),
        (BF16, variant(2, 1, 512), True),
        (BF16, variant(4, 2, 40, gated=True, window=24, chunked=True, sharpening=Sharpening(0.1, 50)), False),
        (FP16, variant(2, 1, 64, normed="all", keys_are_values=True, borrows=True), False),
    ]:
        check_attention("cuda", dtype, settings, steps, fp8)
        if has_wgmma() and not fp8 and settings.head_size <= 256:
            check_attention("cuda", dtype, settings, steps, prefill="prefill_wgmma")


def other_mixers():
    steps = [((70, 3), 1, 2), (1, (3, "draft", 2), 1), (1, 1, 1)]
    for dtype, layer in [
        (BF16, ("delta_net", 2, 1, 128, 128)),
        (FP16, ("delta_net", 2, 2, 24, 72)),
        (FP16, ("mamba", 8, 2, 16, 40, 320)),
    ]:
        check_recurrence("cuda", dtype, recurrent_layer(*layer), steps)
    for dtype, sizes in [(BF16, (20, 512, 64, 264)), (FP16, (3, 40, 8, 0, False))]:
        check_latent("cuda", dtype, latent_variant(*sizes), [(100, 1), (1, 1), (3, 1)])
    check_latent("cuda", BF16, latent_variant(20, 512, 64, 1608), [(40,) * 5, (1,) * 5])
    for kind, dtype in [("int4-g64-zeros", BF16), ("fp8-block", FP16), ("nvfp4", BF16)]:
        check_up_projection("cuda", dtype, kind, 35, 2, 144, 16, 192)
    for rows in (3, 17):
        check_junction("cuda", BF16, rows, 520, 2, 3)


def sampler():
    for size in (50, 9001):
        check_sampling(
            "cuda", BF16, size, [Sampling(), Sampling(1.2, 0.7, 20, 0.4, 0.01), Sampling(top_k=1500)]
        )


def calibration():
    gptq_kernel.check(torch.device("cuda", 0))


_ALL = portable_kernels, hopper_kernels, epilogues, experts, plain_layers, attention, other_mixers, sampler
PARTS = {part.__name__: part for part in (*_ALL, calibration)}

if __name__ == "__main__":
    # racecheck faults in cuBLAS's kernels, so dense products are done on the CPU.
    native.dense_product = lambda x, w, bias: (x.cpu().float() @ w.cpu().float().T + bias.cpu()).to(x)
    for name in sys.argv[1:] or PARTS:
        torch.manual_seed(0)  # so that a part has the same inputs whichever others run
        PARTS[name]()
    print("every result matched")
