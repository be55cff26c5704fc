"""Every producer's layout is read with each weight's exact value."""

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from stored import open_tensors, read_layer, stored_layer

import gemcut
from gemcut import quantizers
from gemcut.errors import ArgumentError, CheckpointError
from gemcut.formats import take_rows
from gemcut.formats.window import Window
from gemcut.models.loading.outline import outline

CPU = torch.device("cpu")
SAMPLES = pytest.mark.parametrize("folder", tiny.all_samples(), ids=lambda folder: folder.name)


def compressed(*groups, **more):
    named = {f"group_{number}": group for number, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, **more}


def integer_group(group_size, targets=("Linear",), bits=4):
    weights = {"type": "int", "num_bits": bits, "symmetric": False, "strategy": "channel"}
    if group_size != -1:
        weights.update(strategy="group", group_size=group_size)
    return {"targets": targets, "format": "pack-quantized", "weights": weights}


@SAMPLES
def test_sample_gives_its_producers_weights_and_logits(folder):
    expected = load_file(folder / "expected.safetensors")
    model = gemcut.load(folder, device="cpu", dtype=torch.float32)
    assert tiny.distance(tiny.output(model, expected["input_ids"]), expected["logits"]) < 1e-4
    assert len(tiny.packed(model)) == 7 * model.config.num_hidden_layers
    (key,) = (key for key in expected if key.startswith("weight:"))
    assert torch.equal(model.get_submodule(key.removeprefix("weight:")).dequantize(), expected[key])


@pytest.mark.gpu
@SAMPLES
def test_sample_runs_through_the_kernels(folder):
    expected = load_file(folder / "expected.safetensors")
    model = gemcut.load(folder, device="cuda", dtype=torch.bfloat16, strict=True)
    assert tiny.distance(tiny.output(model, expected["input_ids"]), expected["logits"]) < 2e-2
    report = {layer.name: layer.kernel for layer in gemcut.explain(model, rows=8).layers}
    assert {report[name] for name in tiny.packed(model)} == {"decode"}
    tiny.assert_same_weights(model.cpu(), gemcut.load(folder, device="cpu", dtype=torch.bfloat16))


@settings(max_examples=60)
@given(
    producer=st.sampled_from(["gptq", "gptq_v2", "awq", "compressed-tensors"]),
    bits=st.sampled_from([4, 8]),
    n=st.integers(1, 80),
    k=st.integers(1, 300),
    group_size=st.sampled_from([-1, 16, 32, 64, 128, 256]),
    shuffled=st.booleans(),
)
def test_integers_of_any_shape(tmp_path, producer, bits, n, k, group_size, shuffled):
    if producer == "awq":
        quantization = {"quant_method": "awq", "group_size": group_size}
        tensors, weight = tiny.awq(-(-n // 8) * 8, k, group_size)
    elif producer == "compressed-tensors":
        quantization = compressed(integer_group(group_size, bits=bits))
        codes, zeros, scales, index, weight = tiny.integers(n, k, group_size, bits, shuffled)
        tensors = {"weight_packed": tiny.words(codes, bits), "weight_zero_point": tiny.words(zeros.T, bits).T}
        tensors |= {"weight_scale": scales, "weight_shape": torch.tensor([n, k])}
        tensors |= {"weight_g_idx": index.int()} if shuffled else {}
    else:
        quantization = tiny.GPTQ_SETTINGS | {
            "bits": bits,
            "group_size": group_size,
            "checkpoint_format": producer,
        }
        tensors, weight = tiny.gptq(n, k, group_size, bits, shuffled, 1 if producer == "gptq" else 2)
    stored = stored_layer(tmp_path, quantization, tensors)
    assert torch.equal(gemcut.Linear(stored.read(CPU)).dequantize(), weight)
    shard = Window(slice(n // 3, n), slice(k // 2, k))
    assert torch.equal(gemcut.Linear(stored.read(CPU, shard)).dequantize(), weight[shard])


@pytest.mark.parametrize("strategy", ["channel", "tensor"])
@pytest.mark.parametrize("symmetric", [True, False])
def test_int8_in_twos_complement(tmp_path, strategy, symmetric):
    codes, shape = torch.arange(-128, 128).repeat(3, 1), (3, 1) if strategy == "channel" else (1,)
    scales, zeros = torch.rand(shape) + 1, torch.randint(-128, 128, shape) * (not symmetric)
    tensors = {"weight": codes.char(), "weight_scale": scales, "input_scale": torch.ones(1)}
    tensors |= {} if symmetric else {"weight_zero_point": zeros.char()}
    weights = {"type": "int", "num_bits": 8, "symmetric": symmetric, "strategy": strategy}
    group = {"targets": ["Linear"], "format": "int-quantized", "weights": weights}
    assert torch.equal(
        read_layer(tmp_path, compressed(group), tensors).dequantize(), (codes - zeros) * scales
    )


def test_gpt_oss_stacks_give_a_layer_for_each_expert(tmp_path):
    codes, exponents = torch.randint(16, (3, 10, 2, 32)), torch.randint(110, 135, (3, 10, 2))
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))
    weights = (values * 2.0 ** (exponents[..., None] - 127)).flatten(2)
    parts = {"blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), "scales": exponents.byte()}
    tensors = {f"experts.down_proj_{name}": part for name, part in parts.items()}
    contents = open_tensors(tmp_path, {"quant_method": "mxfp4"}, tensors)
    for expert, weight in enumerate(weights):
        assert torch.equal(contents[f"experts.{expert}.down_proj.weight"].read(CPU).dequantize(), weight)
    tensors["experts.down_proj_blocks"] = parts["blocks"].flatten(2)
    with pytest.raises(CheckpointError, match=r"down_proj_blocks has the shape \[3, 10, 32\], not"):
        open_tensors(tmp_path, {"quant_method": "mxfp4"}, tensors)


def test_awq_that_is_unpacked_in_several_chunks(tmp_path):
    tensors, weight = tiny.awq(1032, 2048, 128)
    assert torch.equal(read_layer(tmp_path, {"quant_method": "awq"}, tensors).dequantize(), weight)


@pytest.mark.parametrize(("label", "stored"), [("gptq", 0x88888888 - 2**32), ("gptq_v2", 0x77777777)])
def test_symmetric_gptq_under_the_other_versions_label(tmp_path, label, stored):
    tensors, _ = tiny.gptq(16, 64)
    tensors["qzeros"].fill_(stored)
    with pytest.raises(CheckpointError, match=f"the config says {label}; set its `checkpoint_format`"):
        read_layer(tmp_path, tiny.GPTQ_SETTINGS | {"sym": True, "checkpoint_format": label}, tensors)


@pytest.mark.parametrize("targets", [["renamed.layer"], ["re:l.*"], ["Linear"]])
@pytest.mark.parametrize("order", [1, -1])
def test_the_tensors_choose_among_targets_that_overlap_or_miss(tmp_path, targets, order):
    tensors, weight = tiny.compressed_int4(16, 128)
    symmetric = integer_group(32, targets)
    symmetric["weights"]["symmetric"] = True
    fp8 = {"targets": targets, "format": "float-quantized", "weights": {"type": "float", "num_bits": 8}}
    groups = [fp8, symmetric, integer_group(64, targets), integer_group(32, targets)][::order]
    assert torch.equal(read_layer(tmp_path, compressed(*groups), tensors).dequantize(), weight)


def test_schemes_that_the_tensors_cannot_tell_apart(tmp_path):
    tensors, weight = tiny.compressed_int4(16, 192, 128)  # as many scales as with groups of 96
    with pytest.raises(CheckpointError, match="fits several of the config's schemes"):
        read_layer(tmp_path, compressed(integer_group(96, ["one"]), integer_group(128, ["other"])), tensors)
    named = compressed(integer_group(96), integer_group(128, ["layer"]))
    assert torch.equal(read_layer(tmp_path, named, tensors).dequantize(), weight)


@pytest.mark.parametrize("symmetric", [True, False])
def test_four_bit_values_stored_in_whole_bytes(tmp_path, symmetric):
    codes, zeros, scales, index, _ = tiny.integers(24, 160, 64)
    zeros = torch.full_like(zeros, 8) if symmetric else zeros
    tensors = {"weight": (codes - 8).char(), "weight_scale": scales}
    tensors |= {} if symmetric else {"weight_zero_point": (zeros - 8).char()}
    group = integer_group(64) | {"format": "int-quantized", "input_activations": {"num_bits": 8}}
    group["weights"]["symmetric"] = symmetric
    weight = read_layer(tmp_path, compressed(group), tensors)
    assert torch.equal(weight.dequantize(), (codes - zeros[:, index]) * scales.float()[:, index])

    tensors["weight"][3, 5] = 8
    with pytest.raises(ArgumentError, match="more than the 4 bits"):
        read_layer(tmp_path, compressed(group), tensors)


@pytest.mark.parametrize(
    ("packing", "pack"),
    [
        (None, tiny.gptq),
        ("auto_round:auto_gptq", tiny.gptq),
        ("auto_round", lambda *sizes: tiny.gptq(*sizes, version=2)),
        ("auto_round:gptqmodel", lambda *sizes: tiny.gptq(*sizes, version=2)),
        ("auto_round:auto_awq", tiny.awq),
    ],
)
@pytest.mark.parametrize("key", ["layer", ".*aye.*", "renamed"])
def test_autoround(tmp_path, packing, pack, key):
    tensors, weight = pack(16, 128, 32)
    tensors.pop("g_idx", None)
    quantization = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": False, "iters": 200}
    quantization |= {"packing_format": packing, "extra_config": {key: {"group_size": 32}, "x": {"bits": 16}}}
    assert torch.equal(read_layer(tmp_path, quantization, tensors).dequantize(), weight)
    with pytest.raises(CheckpointError, match="data_type is 'mx_fp'"):
        read_layer(tmp_path, quantization | {"data_type": "mx_fp"}, tensors)


def test_needless_zero_points_and_group_index_are_dropped(tmp_path):
    tensors, _ = tiny.gptq(16, 64)
    tensors["qzeros"].fill_(0x77777777)
    weight = read_layer(tmp_path, tiny.GPTQ_SETTINGS, tensors)
    assert weight.zeros is None and weight.group_index is None


@pytest.mark.parametrize(
    ("quantization", "block", "scale_name"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, (128, 128), "weight_scale_inv"),
        ({"quant_method": "fp8"}, (200, 192), "weight_scale"),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, (1, 192), "weight_scale"),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, (128, 128), "weight_scale"),
        ({"quant_method": "fp8"}, (128, 128), "scale"),
        ({"quant_method": "fp8", "weight_block_size": [64.0, 128.0]}, (64, 128), "scale"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, (200, 192), "qscale_weight"),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, (1, 192), "weight_scale"),
    ],
)
def test_fp8_scales(tmp_path, quantization, block, scale_name):
    tensors, weight = tiny.fp8(200, 192, block, scale_name)
    if quantization.get("quant_algo") == "FP8_PB_WO":
        tensors[scale_name] = tensors[scale_name][:, None, :, None]
    assert torch.equal(read_layer(tmp_path, quantization, tensors).dequantize(), weight)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_fp8_scales_that_are_exponents(tmp_path, dtype):
    codes = tiny.fp8(128, 256, (128, 128))[0]["weight"]
    tensors = {"weight": codes, "scale": torch.tensor([[120, 117]], dtype=torch.uint8).view(dtype)}
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    expected = codes.float() * torch.tensor([2.0**-7, 2.0**-10]).repeat_interleave(128)
    assert torch.equal(read_layer(tmp_path, quantization, tensors).dequantize(), expected)


@pytest.mark.parametrize(
    ("method", "block"), [("row", (1, 256)), ("tensor", (128, 256)), ("block", (64, 128))]
)
def test_gptqmodels_fp8_scales_divide(tmp_path, method, block):
    tensors, weight = tiny.fp8(128, 256, block, "weight_scale_inv")
    tensors["weight_scale_inv"] = 1 / tensors["weight_scale_inv"].squeeze()
    quantization = {
        "quant_method": "fp8",
        "bits": 8,
        "format": "float8_e4m3fn",
        "weight_scale_method": method,
    }
    quantization |= {
        "weight_scale_semantics": "inverse",
        "weight_block_size": block if method == "block" else None,
    }
    torch.testing.assert_close(
        read_layer(tmp_path, quantization, tensors).dequantize(), weight, rtol=3e-7, atol=0
    )


@pytest.mark.parametrize(
    ("recipes", "shuffled", "fits"),
    [
        ([("int4", 32, True), ("int4", 32, False)], True, True),
        ([("int4", 32, True), ("int4", 64, True)], False, False),
        ([("fp8", -1, True)] * 2, True, True),
        ([("fp8", 128, True)] * 2, False, True),
        ([("fp8", 128, True)] * 2, True, False),
        ([("nvfp4", 16, True)], True, True),
        ([("nvfp4", 16, True)] * 2, False, False),  # each has its own layer scale
    ],
)
def test_joined_layers_keep_their_own_scales_or_are_not_joined(recipes, shuffled, fits):
    parts = [quantizers.quantize(torch.randn(144, 256) * 3**i, *recipe) for i, recipe in enumerate(recipes)]
    rows = (torch.randperm if shuffled else torch.arange)(144 * len(parts))
    joined = take_rows(parts, rows)
    assert (joined is not None) == fits
    if fits:
        expected = torch.cat([part.dequantize() for part in parts])[rows]
        assert torch.equal(gemcut.Linear(joined).dequantize(), expected)


def only_down_proj(tmp_path, quantization, tensors, n, k, device, dtype):
    """Loads a whole model, of which one layer has the given tensors."""
    folder = tiny.saved(tmp_path, hidden_size=n, intermediate_size=k, num_hidden_layers=1, dtype=dtype)
    tiny.quantize_folder(
        folder, quantization, lambda *_: (tensors, torch.zeros(n, k)), lambda name: "down" in name
    )
    return gemcut.load(folder, device=device).model.layers[0].mlp.down_proj


def test_awq_zero_points_of_zero_have_no_offset(tmp_path, device):
    tensors = {
        "qweight": torch.full((128, 8), 0x33333333, dtype=torch.int32),
        "qzeros": torch.zeros(1, 8, dtype=torch.int32),
        "scales": torch.full((1, 64), 0.5, dtype=torch.float16),
    }
    layer = only_down_proj(tmp_path, {"quant_method": "awq"}, tensors, 64, 128, device, torch.float16)
    assert layer(torch.ones(1, 128, dtype=torch.float16, device=device)).tolist() == [[192.0] * 64]


def test_nvfp4_scales_at_their_limits_lose_nothing_in_float16(tmp_path, device):
    tensors = {
        "weight": torch.full((64, 128), 0x77, dtype=torch.uint8),
        "weight_scale": torch.full((64, 16), 448.0).to(tiny.E4M3),
        "weight_scale_2": torch.tensor(2.0**-13),
    }
    layer = only_down_proj(tmp_path, tiny.NVFP4_SETTINGS, tensors, 64, 256, device, torch.float16)
    assert layer(torch.ones(1, 256, dtype=torch.float16, device=device)).tolist() == [[84.0] * 64]


def test_act_order_with_float16_scales_in_a_bfloat16_model(tmp_path, device):
    tensors, weight = tiny.gptq(128, 512, 128, shuffled=True)
    quantization = tiny.GPTQ_SETTINGS | {"group_size": 128, "desc_act": True}
    layer = only_down_proj(tmp_path, quantization, tensors, 128, 512, device, torch.bfloat16)
    assert torch.equal(layer.dequantize().cpu(), weight)
    x = torch.randn(3, 512).bfloat16()
    assert tiny.distance(layer(x.to(device)).cpu().double(), x.double() @ weight.double().T) < 4e-3


def assert_loads_as(folder, weights, reference):
    model = gemcut.load(folder, device="cpu")
    assert tiny.packed(model).keys() == weights.keys()
    assert all(torch.equal(model.get_submodule(name).dequantize(), weights[name]) for name in weights)
    assert tiny.distance(tiny.output(model), tiny.output(reference)) < 1e-5
    return model


def test_gptq_dynamic_overrides_and_a_four_bit_head(tmp_path):
    dynamic = {r"+:.*\.down_proj": {"group_size": -1}, r"-:model\.layers\.1\.": {}, "lm_head": {"bits": 4}}
    made = tiny.quantize_folder(
        tiny.saved(tmp_path),
        tiny.GPTQ_SETTINGS | {"dynamic": dynamic, "lm_head": True},
        lambda layer, n, k: tiny.gptq(n, k, -1 if "down" in layer else 32),
        lambda layer: "layers.0" in layer or layer == "lm_head",
    )
    model = assert_loads_as(tmp_path, *made)
    reasons = {layer.name: layer.reason for layer in gemcut.explain(model).layers}
    assert reasons["model.layers.1.mlp.up_proj"] == "the checkpoint stores it unquantised"


def test_an_eight_bit_head_stays_packed_and_is_foreseen(tmp_path):
    made = tiny.quantize_folder(
        tiny.saved(tmp_path),
        tiny.GPTQ_SETTINGS | {"lm_head": True},
        lambda layer, n, k: tiny.gptq(n, k, bits=8 if layer == "lm_head" else 4),
        lambda layer: "embed" not in layer,
    )
    assert assert_loads_as(tmp_path, *made).lm_head.format == outline(tmp_path).lm_head.format == "int8"


def test_formats_mixed_in_one_model(tmp_path):
    channel = {"type": "float", "num_bits": 8, "strategy": "channel"}
    quantization = compressed(
        integer_group(32),
        {"targets": [r"re:.*self_attn\."], "format": "float-quantized", "weights": channel},
        integer_group(-1, ["model.layers.0.self_attn.o_proj"]),
        format="mixed-precision",
        ignore=["lm_head", "re:.*up_proj"],
    )

    def pack(layer, n, k):
        if layer == "model.layers.0.self_attn.o_proj":
            return tiny.compressed_int4(n, k, -1)
        return tiny.fp8(n, k, (1, k)) if "self_attn" in layer else tiny.compressed_int4(n, k)

    made = tiny.quantize_folder(
        tiny.saved(tmp_path), quantization, pack, lambda layer: "proj" in layer and "up_" not in layer
    )
    model = assert_loads_as(tmp_path, *made)
    assert {layer.format for layer in tiny.packed(model).values()} == {"int4", "fp8"}


def test_scales_of_activations_and_the_cache_are_passed_over(tmp_path):
    made = tiny.quantize_folder(
        tiny.saved(tmp_path), tiny.NVFP4_SETTINGS, lambda _, n, k: tiny.modelopt_nvfp4(n, k)
    )
    with tiny.edit_tensors(tmp_path) as tensors:
        for name in ("k_scale", "v_proj.v_scale", "k_proj.k_bias", "q_proj.input_scale"):
            tensors[f"model.layers.0.self_attn.{name}"] = torch.tensor(0.5)
    assert_loads_as(tmp_path, *made)
