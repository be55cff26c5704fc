"""`load(..., weights="random")` gives the model that a real load gives, but for its values."""

import pytest
import tiny
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import gemcut
from gemcut import formats
from gemcut.errors import ArgumentError, SlowPathError
from gemcut.models.loading import architecture


def random(source, format=None, **options):
    return gemcut.load(source, format, weights="random", **{"device": "cpu"} | options)


def tensors_of(model):
    return {name: (tensor.shape, tensor.dtype, tensor.device) for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("k", [512, 201])
@pytest.mark.parametrize(
    ("format", "group_size", "symmetric"),
    [
        ("int4", None, True),
        ("int4", 32, False),
        ("int4", -1, False),
        ("fp8", None, True),
        ("fp8", -1, True),
        ("nvfp4", None, True),
    ],
)
def test_values_are_centred_and_of_the_usual_size(format, group_size, symmetric, k, device):
    generator = torch.Generator(device).manual_seed(1)
    weight = formats.random((1000, k), format, group_size, symmetric, torch.bfloat16, generator)
    values = weight.dequantize()
    assert values.shape == (1000, k) and values.device.type == device
    assert abs(values.mean()) < 3e-4 and 0.018 < values.std() < 0.022
    packed = formats.pack(weight)
    assert torch.equal(formats.unpack(packed).dequantize(), values)
    like = gemcut.Linear.from_float(values.bfloat16(), format, None, group_size, symmetric)
    assert packed.layout == like.packed.layout


@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        ("mixtral", "int4", {}),
        ("mixtral", "dense", {}),
        ("qwen2", "int4", {"head": True, "symmetric": True, "group_size": 32, "dtype": "float16"}),
        ("qwen2", None, {"fast_generate": False}),
        ("gpt2", "nvfp4", {"skip": "c_fc", "impl": "eager"}),
        ("gptj", "fp8", {"group_size": -1}),
    ],
)
def test_the_model_is_laid_out_as_a_loaded_one(tmp_path, kind, format, options, device):
    tiny.saved(tmp_path, kind, torch.bfloat16)
    loaded = gemcut.load(tmp_path, format, device=device, **options)
    (tmp_path / "model.safetensors").unlink()
    made = random(tmp_path, format, device=device, **options)
    assert gemcut.explain(made) == gemcut.explain(loaded)
    assert tensors_of(made) == tensors_of(loaded)
    assert len(list(made.parameters())) == len(list(loaded.parameters()))  # the same are tied
    assert tiny.output(made).isfinite().all() and tiny.output(made).std() > 0


def test_it_is_seeded_and_leaves_the_global_state_alone(tmp_path):
    # Mamba samples its time steps as it is initialised.
    transformers.MambaConfig(vocab_size=64, hidden_size=64, num_hidden_layers=2).save_pretrained(tmp_path)
    state = torch.get_rng_state()
    first = random(tmp_path / "config.json", "int4")
    assert torch.equal(torch.get_rng_state(), state) and first.dtype == torch.bfloat16
    torch.manual_seed(5)
    tiny.assert_same_weights(random(str(tmp_path), "int4"), first)
    one, other = (layer.mixer.in_proj.dequantize() for layer in first.backbone.layers)
    assert not torch.equal(one, other)


@pytest.mark.parametrize("kind", ["mixtral", "llama4_text"])  # Llama 4's experts start as zeros
def test_a_packed_layer_never_has_plain_values(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(architecture, "LARGE_BYTES", 1 << 12)
    tiny.saved(tmp_path, kind, intermediate_size=512)
    largest = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
                largest.append(0 if "empty" in func.name() or func.is_view else result.numel())
            return result

    with Watch():
        model = random(tmp_path, "int4")
    assert max(largest) == model.lm_head.weight.numel() < 512 * 64


def test_a_device_map_is_planned_from_the_packed_sizes(tmp_path):
    tiny.saved(tmp_path, dtype=torch.bfloat16, intermediate_size=2048)
    options = {"device": None, "device_map": "sequential", "max_memory": {"cpu": 1_000_000}}
    assert tiny.packed(random(tmp_path, "int4", **options))
    with pytest.raises(ArgumentError, match="do not fit"):
        random(tmp_path, **options)


def test_what_cannot_apply_is_refused(tmp_path):
    tiny.saved(tmp_path)
    with pytest.raises(ArgumentError, match="'randn'"):
        gemcut.load(tmp_path, weights="randn")
    with pytest.raises(ArgumentError, match="`expand` is for stored weights"):
        random(tmp_path, "int4", expand=True)
    with pytest.raises(SlowPathError):
        random(tmp_path, strict=True)
    with pytest.raises(ArgumentError, match="give the `format`"):
        random(tiny.SAMPLES / tiny.GPTQ)
    assert {layer.format for layer in tiny.packed(random(tiny.SAMPLES / tiny.GPTQ, "fp8")).values()} == {
        "fp8"
    }
