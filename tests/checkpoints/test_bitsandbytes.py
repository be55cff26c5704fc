"""bitsandbytes' layouts, held to that library's own results."""

import json

import pytest
import tiny
import torch
import transformers
from stored import read_layer, stored_layer

import gemcut
from gemcut.errors import CheckpointError, SlowPathError
from gemcut.formats.window import Window

bnb = pytest.importorskip("bitsandbytes.functional")
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
STATE = "weight.quant_state.bitsandbytes__nf4"


def four_bits(n, k, table="nf4", block=64, nested=True, storage=torch.uint8):
    codes, state = bnb.quantize_4bit(torch.randn(n, k) / 50, None, None, block, nested, table, storage)
    tensors = {f"weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
    scales = state.absmax
    if nested:
        scales = bnb.dequantize_blockwise(scales, state.state2) + state.offset
    pairs = codes.view(torch.uint8).flatten()
    values = state.code[torch.stack([pairs >> 4, pairs & 15], 1).flatten()[: n * k].long()]
    exact = (values * scales.repeat_interleave(block)[: n * k]).view(n, k)
    # Its CPU kernel may go through 16 bits, and takes no block that spans two rows.
    state.shape = (1, n * k)
    assert tiny.distance(bnb.dequantize_4bit(codes, state).view(n, k), exact) < 4e-3
    return {"weight": codes, **tensors}, exact


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
@pytest.mark.parametrize(("block", "nested"), [(64, True), (64, False), (128, True)])
def test_nf4_stays_packed_with_its_exact_values(tmp_path, block, nested, storage):
    tensors, weight = four_bits(50, 768, "nf4", block, nested, storage)
    stored = stored_layer(tmp_path, NF4, tensors)
    assert torch.equal(gemcut.Linear(stored.read(torch.device("cpu"))).dequantize(), weight)
    shard = Window(slice(7, 33), slice(192, 500))
    assert torch.equal(stored.read(torch.device("cpu"), shard).dequantize(), weight[shard])


@pytest.mark.parametrize(
    ("table", "k", "said"), [("fp4", 96, "FP4"), ("nf4", 96, "blocks of 64 over rows of 96")]
)
def test_what_no_kernel_reads_is_expanded_on_request(tmp_path, table, k, said):
    weights, _ = tiny.quantize_folder(
        tiny.saved(tmp_path, intermediate_size=k),
        NF4 | {"bnb_4bit_quant_type": table},
        lambda _, n, k: four_bits(n, k, table),
        lambda layer: layer.endswith("0.mlp.down_proj"),
    )
    with pytest.raises(CheckpointError, match=f"down_proj.*no kernel for .*{said}.*expand=True"):
        gemcut.load(tmp_path, device="cpu", dtype=torch.bfloat16)
    for options in ({"dtype": torch.float32}, {"dtype": torch.bfloat16, "expand": True}):
        with pytest.warns(gemcut.SlowPathWarning, match="down_proj is not packed: it was expanded"):
            model = gemcut.load(tmp_path, device="cpu", **options)
        ((name, weight),) = weights.items()
        assert torch.equal(model.get_submodule(name).weight, weight.to(options["dtype"]))
    with pytest.raises(SlowPathError, match="down_proj"):
        gemcut.load(tmp_path, device="cpu", strict=True)


def test_llm_int8(tmp_path):
    codes, peaks, _ = bnb.int8_vectorwise_quant(torch.randn(40, 200).half())
    tensors = {"weight": codes, "SCB": peaks, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    settings = {"load_in_8bit": True, "llm_int8_threshold": 6.0}  # early configs name no method
    weight = gemcut.Linear(read_layer(tmp_path, settings, tensors)).dequantize()
    torch.testing.assert_close(weight, bnb.int8_vectorwise_dequant(codes, peaks), rtol=3e-7, atol=0)
    with pytest.raises(CheckpointError, match="one GPU generation's layout"):
        read_layer(tmp_path, settings, tensors | {"weight_format": torch.tensor(2, dtype=torch.uint8)})


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("[1, 2]", "not a JSON object"),
        ("{" * 5000, "not a JSON object"),
        ({"shape": [16, 64]}, "do not fit 16 x 64"),
        ({"shape": [-16, -128]}, "two positive sizes"),
        ({"blocksize": 0}, "positive size"),
        ({"blocksize": 128}, "absmax is"),
        ({"nested_offset": None}, "nested_offset is missing"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_damaged_state_is_named(tmp_path, change, said):
    tensors, _ = four_bits(16, 128)
    text = change if isinstance(change, str) else json.dumps(json.loads(bytes(tensors[STATE])) | change)
    tensors[STATE] = torch.tensor(list(text.encode()), dtype=torch.uint8)
    with pytest.raises(CheckpointError, match=said):
        read_layer(tmp_path, NF4, tensors)


def test_our_quantiser_gives_the_values_that_theirs_does():
    weight = torch.randn(32, 256)
    theirs = bnb.dequantize_4bit(*bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    assert tiny.distance(gemcut.Linear.from_float(weight, "nf4").dequantize(), theirs) < 4e-3


@pytest.mark.filterwarnings("ignore:gemcut can load")
def test_stock_transformers_opens_what_we_save(tmp_path):
    model = gemcut.quantize(tiny.model("qwen2", torch.bfloat16, intermediate_size=128), "nf4", skip="1.mlp")
    gemcut.save(model, tmp_path)
    stock, report = transformers.Qwen2ForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert tiny.distance(tiny.output(stock), tiny.output(model)) < 0.015
    tiny.assert_same_weights(gemcut.load(tmp_path, device="cpu"), model)


@pytest.mark.filterwarnings("ignore:gemcut can load")
@pytest.mark.parametrize("inputs", [96, 71])
def test_rows_that_end_within_a_block_come_back_packed(tmp_path, inputs):
    model = gemcut.quantize(tiny.model(intermediate_size=inputs), "nf4")
    gemcut.save(model, tmp_path)
    tiny.assert_same_weights(gemcut.load(tmp_path, device="cpu"), model)


@pytest.mark.filterwarnings("ignore:.*quantised already")
def test_nf4_beside_another_format_is_not_saved(tmp_path):
    model = gemcut.quantize(tiny.model(), "nf4", skip="mlp")
    gemcut.quantize(model.model.layers[1].mlp, "int4")
    with pytest.raises(CheckpointError, match="no checkpoint holds NF4 beside another format"):
        gemcut.save(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
