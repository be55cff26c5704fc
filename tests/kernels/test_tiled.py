"""The tiled kernel in every shape of block, and with split-K."""

import itertools

import pytest
import torch
from reference import BF16, FP16, KINDS, assert_matches
from tilings import tiled_tilings

import gemcut
from gemcut.core.abi import Tiling
from gemcut.errors import CoreError

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_every_tiling_is_right(kind, dtype):
    # K ends inside a round of every team count, and N inside a strip.
    weight, bias = KINDS[kind](331, 2104), torch.randn(331)
    layer, values = gemcut.Linear(weight.to("cuda"), bias), weight.dequantize().cuda()
    native = layer.matmul.native
    tilings = list(tiled_tilings(native, dtype))
    assert {(32, 1), (32, 3), (64, 1), (64, 3)} <= {(one.tokens, one.split) for one in tilings}
    for native.tiling, rows in zip(tilings, itertools.cycle([1, 133, 37]), strict=False):
        x = torch.randn(rows, 2104, device="cuda").to(dtype)
        assert_matches(native.tiled(x, layer.bias), x, values, layer.bias)


def test_a_narrow_layer_splits_k_and_its_shortcut_and_graph_give_the_same_bits():
    dispatch = gemcut.routing.GemmDispatch(w4a16_variant=2)
    layer = gemcut.Linear.from_float(
        torch.randn(1024, 8192, device="cuda", dtype=BF16), "int4", dispatch=dispatch
    )
    x, native = torch.randn(64, 8192, device="cuda", dtype=BF16), layer.matmul.native
    assert native.tiled_tiling(x).split > 1 and native.tiled_tiling(x, invariant=True).split == 1
    first, second = layer(x), layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = layer(x)
    graph.replay()
    assert_matches(first, x, layer.dequantize())
    assert torch.equal(first, second) and torch.equal(first, replayed)


@pytest.mark.parametrize("change", [{"tokens": 48}, {"outputs": 272}, {"outputs": 48}, {"split": 9}], ids=str)
def test_a_tiling_that_it_lacks_is_refused(change):
    native = gemcut.Linear(KINDS["nvfp4"](64, 2048).to("cuda")).matmul.native
    native.tiling = Tiling(**{"tokens": 64, "outputs": 256, "teams": 2, "split": 1} | change)
    with pytest.raises(CoreError, match="argument"):
        native.tiled(torch.randn(3, 2048, device="cuda", dtype=BF16), None)
