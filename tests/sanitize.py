"""A short run through every kernel and branch, for compute-sanitizer (see docs/architecture.md)."""

import itertools
from dataclasses import replace

import test_fused
import torch
from reference import BF16, FP16, KINDS, assert_matches

import gemcut
from gemcut.backend.torch import fused, native
from gemcut.core.abi import Schedule

SHAPES = [(1, 1, 1), (17, 65, 9), (72, 1216, 3), (40, 200, 130), (330, 2100, 16)]


def matmuls():
    kinds = ["int4", "int4-g64-zeros", "int4-g32-zeros-fp32", "int4-row-zeros", "int4-act-order"]
    for kind in [*kinds, "fp8-block", "fp8-tensor", "nvfp4"]:
        for (n, k, rows), dtype in zip(SHAPES, itertools.cycle([BF16, FP16])):
            weight, bias, x = KINDS[kind](n, k), torch.randn(n), torch.randn(rows, k).to(dtype)
            layer = gemcut.Linear(weight, bias).cuda()
            for _ in range(2):  # the first launch does not overlap
                assert_matches(layer(x.cuda()).cpu(), x, weight.dequantize(), bias)
        # Few blocks and shallow rings, so that passes repeat and the rings wrap.
        kernel = layer.matmul.native
        for (clusters, split), rows in itertools.product([(1, 1), (3, 2)], [2, 16]):
            kernel.schedule = Schedule(clusters, split, slots=2, stages=2, in_flight=2)
            assert_matches(kernel.decode(x[:rows].cuda(), None).cpu(), x[:rows], weight.dequantize())
    for sizes in [(1, 576, 1552), (21, 1024, 512)]:
        test_fused.test_residual_norm_and_gate_between_two_matmuls(BF16, "int4-g64-zeros", *sizes)


def attention():
    cases = [(0, None), (17, None), (319, None), (200, 70)]
    for (size, dtype), (length, window) in itertools.product([(128, BF16), (64, FP16)], cases):
        gain, qkv, keys, values, cos, sin = (
            torch.randn(shape).to(dtype)
            for shape in [size, (2, 24 * size), *[(2, 2, 320, size)] * 2, *[(320, size)] * 2]
        )
        spec, starts = (
            fused.Attention(0.02, window, size == 128, gain, gain, 0.01),
            torch.tensor([0, length // 2]),
        )
        expected, _, _ = test_fused.attend(spec, qkv, keys, values, cos, sin, length, starts)

        qkv, keys, values, gain = qkv.cuda(), keys.cuda(), values.cuda(), gain.cuda()
        attender = fused.Attender(20, keys, torch.tensor(length).cuda(), starts.cuda())
        attender.cos.copy_(cos), attender.sin.copy_(sin)
        out = qkv.new_empty(2, 20 * size)
        attender(replace(spec, query_gain=gain, key_gain=gain), qkv, keys, values, out)
        test_fused.assert_close(out.cpu(), expected)


if __name__ == "__main__":
    torch.manual_seed(0)
    # racecheck faults in cuBLAS's kernels, so dense products are done on the CPU.
    native.linear = lambda x, w, bias: (x.cpu().float() @ w.cpu().float().T + bias.cpu()).to(x)
    matmuls()
    attention()
    print("every result matched")
