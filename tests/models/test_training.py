"""Gradients through packed layers, and PEFT's adapters around them."""

import copy
import pickle
import warnings

import pytest
import reference
import tiny
import torch
import torch.distributed as dist
import transformers
from generation import build, device, last_loop, prompt  # noqa: F401 (a fixture)
from reference import BF16, FP16, FP32, assert_matches
from torch.utils.checkpoint import checkpoint

import gemcut
from gemcut import formats
from gemcut.backend.torch import backward
from gemcut.backend.torch.ops import native
from gemcut.errors import ArgumentError, CheckpointError

peft = pytest.importorskip("peft")
gpu = pytest.mark.gpu


def gradient(layer, dy):
    x = torch.randn(*dy.shape[:-1], layer.in_features, dtype=dy.dtype, device=dy.device, requires_grad=True)
    return torch.autograd.grad(layer(x), x, dy)[0]


@pytest.mark.filterwarnings("error::gemcut.SlowPathWarning")
@pytest.mark.parametrize("kind", reference.KINDS)
def test_gradient_of_x(device, kind):  # noqa: F811
    for (n, k), dtype in zip([(256, 512), (72, 200), (33, 77)], [BF16, FP16, BF16], strict=True):
        weight = reference.KINDS[kind](n, k)
        layer = gemcut.Linear(weight).to(device)
        dy = torch.randn(2, 75, n + 1, device=device).to(dtype)[..., 1:]
        assert_matches(gradient(layer, dy), dy, weight.dequantize().T)
        assert gradient(layer, dy[:, :0]).shape == (2, 0, k)


@gpu
@pytest.mark.parametrize("kind", ["int4-act-order", "int4-g64-zeros", "fp8-block", "nvfp4"])
def test_a_repeated_large_gradient_is_right(kind):
    weight = reference.KINDS[kind](72, 4100)
    layer = gemcut.Linear(weight).cuda()
    for _ in range(2):  # the second may take a shortcut
        dy = torch.randn(2, 1030, 73, device="cuda").bfloat16()[..., 1:]
        assert_matches(gradient(layer, dy), dy, weight.dequantize().T)


@gpu
@pytest.mark.parametrize("kind", ["int4-act-order", "fp8-block", "nvfp4"])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_large_weight_is_expanded_in_pieces(monkeypatch, kind, dtype):
    monkeypatch.setattr(native, "SCRATCH_BYTES", 1 << 20)
    weight = reference.KINDS[kind](8200, 1024)
    layer, dy = gemcut.Linear(weight).cuda(), torch.randn(20, 8200, device="cuda").to(dtype)
    x = torch.zeros(20, 1024, device="cuda", dtype=dtype, requires_grad=True)
    y = layer(x)
    torch.autograd.grad(y, x, dy, retain_graph=True)  # cuBLAS takes its workspace
    torch.cuda.reset_peak_memory_stats()
    before, result = torch.cuda.memory_allocated(), torch.autograd.grad(y, x, dy)[0]
    assert torch.cuda.max_memory_allocated() - before < 8200 * 1024  # half of a 16-bit copy
    assert_matches(result, dy, weight.dequantize().T)


@pytest.mark.parametrize("kind", ["int4-act-order", "fp8-block", "nvfp4"])
def test_the_float32_route_sums_its_pieces(monkeypatch, kind):
    monkeypatch.setattr(backward, "SCRATCH_BYTES", 1 << 18)
    weight, dy = reference.KINDS[kind](300, 200), torch.randn(9, 300)
    assert_matches(backward.in_float32(formats.pack(weight), dy), dy, weight.dequantize().T)


@pytest.mark.filterwarnings("ignore::gemcut.SlowPathWarning")
@pytest.mark.parametrize("format", formats.FORMATS)
@pytest.mark.parametrize(("size", "gradient_size"), [(1e6, 1e-3), (1e-7, 1e3)])
def test_weights_outside_the_range_of_float16(device, format, size, gradient_size):  # noqa: F811
    layer = gemcut.Linear.from_float(torch.randn(128, 256, device=device) * size / 4, format)
    dy = (torch.randn(40, 128, device=device) * gradient_size).half()
    assert_matches(gradient(layer, dy), dy, layer.dequantize().T)


@pytest.mark.parametrize("format", formats.FORMATS)
def test_autocast_and_checkpointing_keep_no_expanded_weight(device, format):  # noqa: F811
    bias = torch.randn(256, device=device, requires_grad=True)
    layer = gemcut.Linear.from_float(torch.randn(256, 256, device=device) / 16, format, bias)
    x, dy, saved = (
        torch.randn(24, 256, device=device, requires_grad=True),
        torch.randn(24, 256).to(device, BF16),
        [],
    )
    with torch.autocast(device, BF16):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved.append(tensor) or tensor, lambda t: t
        ):
            outputs = [layer(x)]
        outputs.append(checkpoint(layer, x, use_reentrant=False))
    assert saved and not any(tensor.is_floating_point() for tensor in saved)
    for y in outputs:
        dx, dbias = torch.autograd.grad(y, (x, layer.bias), dy)
        assert dx.dtype == dbias.dtype == FP32
        assert_matches(dx.to(BF16), dy, layer.dequantize().T)
        torch.testing.assert_close(dbias, dy.float().sum(0))


def test_autograd_treats_it_like_any_layer(device):  # noqa: F811
    layer = gemcut.Linear.from_float(torch.randn(64, 128, device=device) / 8, "int4")
    x = torch.randn(2, 20, 128, device=device).bfloat16().requires_grad_()
    dy = torch.randn(2, 20, 64, device=device).bfloat16().requires_grad_()
    (dx,) = torch.autograd.grad(layer(x).mul_(2), x, dy, create_graph=True)
    assert_matches(dx, 2 * dy, layer.dequantize().T)
    assert_matches(torch.autograd.grad(dx, dy, x)[0], 2 * x, layer.dequantize())

    y = layer(x)
    layer.load_state_dict(layer.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def adapted(model, **settings):
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings)).eval()


def expanded(model):
    """The same values in plain layers."""
    twin = copy.deepcopy(model)
    for name, layer in tiny.packed(twin).items():
        plain = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
        plain.weight, plain.bias = torch.nn.Parameter(layer.dequantize().to(model.dtype)), layer.bias
        twin.set_submodule(name, plain)
    return twin


@pytest.mark.parametrize(("kind", "format"), [("llama", "int4"), ("qwen2", "fp8"), ("gpt2", "nvfp4")])
def test_adapters_get_the_gradients_that_plain_layers_give(tmp_path, device, kind, format):  # noqa: F811
    base = gemcut.load(tiny.saved(tmp_path, kind, FP32 if device == "cpu" else BF16), format, device=device)
    gradients = []
    for model in (expanded(base), base):
        torch.manual_seed(0)
        model = adapted(model)
        model.gradient_checkpointing_enable()
        ids = tiny.IDS.to(device)
        model.train()(ids, labels=ids).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert all(name.endswith(".base_layer") for name in tiny.packed(base))
    assert tiny.distance(gradients[1], gradients[0]) < (1e-5 if device == "cpu" else 5e-2)


def test_trainer_lowers_the_loss_and_its_adapter_loads_again(tmp_path, device):  # noqa: F811
    def load():
        return gemcut.load(tiny.SAMPLES / tiny.COMPRESSED, device=device)

    model, ids = adapted(load(), init_lora_weights=True), tiny.IDS.to(device)
    before = model(ids, labels=ids).loss.item()
    settings = transformers.TrainingArguments(
        tmp_path, max_steps=8, learning_rate=1e-2, save_steps=8, use_cpu=device == "cpu", report_to=[]
    )
    rows = [{"input_ids": row, "labels": row} for row in tiny.IDS]
    transformers.Trainer(model, settings, train_dataset=rows).train()
    assert model.eval()(ids, labels=ids).loss < 0.7 * before

    folder, native_way = tmp_path / "checkpoint-8", load()
    assert torch.equal(tiny.output(peft.PeftModel.from_pretrained(load(), folder)), tiny.output(model))
    native_way.load_adapter(str(folder))
    assert tiny.distance(tiny.output(native_way), tiny.output(model)) < 5e-2  # it keeps them in 16 bits
    native_way = pickle.loads(pickle.dumps(native_way))
    native_way.save_pretrained(tmp_path / "again")
    assert {file.name for file in (tmp_path / "again").glob("*.safetensors")} == {"adapter_model.safetensors"}
    assert torch.equal(tiny.output(gemcut.load(folder, device=device)), tiny.output(native_way))


@pytest.mark.filterwarnings("ignore::gemcut.SlowPathWarning")
@pytest.mark.parametrize("targets", ["all-linear", ["embed_tokens"], ["lm_head"]], ids=str)
def test_the_fast_loop_follows_the_adapters(device, targets):  # noqa: F811
    base = build("llama", device, dtype=FP16 if device == "cuda" else None)
    inputs = prompt(base, 5, 3)
    plain = base.generate(**inputs, max_new_tokens=6, do_sample=False)
    model = adapted(base, target_modules=targets)
    model.enable_input_require_grads()  # as training leaves it

    def check():
        options = {
            "max_new_tokens": 6,
            "do_sample": False,
            "return_dict_in_generate": True,
            "output_logits": True,
        }
        result = model.generate(**inputs, **options)
        assert last_loop(model).kind != "stock", last_loop(model).reason
        expected = tiny.output(model, result.sequences[:1, :-1])[0, -6:]
        assert tiny.distance(torch.stack(result.logits)[:, 0].cpu(), expected) < 5e-3
        return result.sequences

    assert not torch.equal(check(), plain)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.neg_().mul_(torch.rand_like(parameter))  # as an optimiser does
    check()
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_scale("default", 3.0)
    check()
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    model.eval()
    check()
    model.set_adapter("other")
    check()
    with model.disable_adapter():
        check()
    gemcut.set_fast_generate(model, False)
    assert "is off" in gemcut.explain(base).loop.reason
    gemcut.set_fast_generate(model)
    assert model.unload() is base
    assert torch.equal(base.generate(**inputs, max_new_tokens=6, do_sample=False), plain)


def test_adapters_go_around_experts_that_are_not_stacked(tmp_path):
    def load():
        return gemcut.load(tmp_path / "base", "int4", device="cpu")

    tiny.saved(tmp_path / "base", "mixtral", hidden_act="relu")
    with pytest.raises(ArgumentError, match="exclude_modules") as caught:
        tiny.output(adapted(load()))
    model = adapted(load(), exclude_modules=str(caught.value).split("'")[1])
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(
        tiny.output(peft.PeftModel.from_pretrained(load(), tmp_path / "adapter")), tiny.output(model)
    )


@pytest.mark.parametrize(
    ("format", "options", "settings", "safely"),
    [
        ("int4", {"group_size": 32}, {}, False),
        ("int4", {"group_size": -1, "symmetric": True, "dtype": FP16}, {}, True),
        ("fp8", {"head": True}, {"target_modules": ["q_proj", "lm_head"]}, False),
        ("nvfp4", {}, {"use_dora": True}, False),
    ],
)
@pytest.mark.filterwarnings("ignore::gemcut.SlowPathWarning", "ignore:.*tie")
def test_merging_quantises_again_and_says_so(tmp_path, device, format, options, settings, safely):  # noqa: F811
    base = gemcut.load(tiny.saved(tmp_path / "plain", "qwen2"), format, device=device, **options)
    layouts = {name: layer.packed.layout for name, layer in tiny.packed(base).items()}
    twin = expanded(base).float()
    before = {name: twin.get_submodule(name).weight.detach().clone() for name in layouts}
    model = pickle.loads(pickle.dumps(adapted(base, **settings)))
    twin = adapted(twin, **settings)
    peft.set_peft_model_state_dict(twin, peft.get_peft_model_state_dict(model, save_embedding_layers=False))
    exact = twin.merge_and_unload()

    with pytest.warns(UserWarning, match="quantises each adapted layer again"):
        merged = model.merge_and_unload(safe_merge=safely)
    assert {name: layer.packed.layout for name, layer in tiny.packed(merged).items()} == layouts
    for name, layer in tiny.packed(merged).items():
        wanted = exact.get_submodule(name).weight.detach()
        change, error = (tiny.distance(values, wanted) for values in (before[name], layer.dequantize()))
        assert error <= min(change / 3, 0.14), name  # so a layer without an adapter is exactly as it was
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(tiny.output(gemcut.load(tmp_path / "merged", device=device)), tiny.output(merged))


def test_a_merge_that_could_be_undone_is_refused_and_changes_nothing(tmp_path):
    model = adapted(gemcut.load(tiny.saved(tmp_path), "int4", device="cpu"))
    before = tiny.output(model)
    with warnings.catch_warnings(action="ignore"), pytest.raises(ArgumentError, match="merge_and_unload"):
        model.merge_adapter()
    assert torch.equal(tiny.output(model), before)
    for whole in (model, model.get_base_model()):
        with pytest.raises(CheckpointError, match="has adapters"):
            gemcut.save(whole, tmp_path / "out")


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_a_trainer_without_an_adapter_is_warned_and_can_save_and_resume(tmp_path, format):
    def trainer():
        settings = transformers.TrainingArguments(
            tmp_path / "run", max_steps=4, learning_rate=1e-2, save_steps=2, use_cpu=True, report_to=[]
        )
        rows = [{"input_ids": row, "labels": row} for row in tiny.IDS]
        return transformers.Trainer(
            gemcut.load(tmp_path / "plain", format, device="cpu"), settings, train_dataset=rows
        )

    tiny.saved(tmp_path / "plain")
    first, second = trainer(), trainer()
    with pytest.warns(UserWarning, match="8,512 .* will train") as caught:
        first.train()
    assert sum("will train" in str(warning.message) for warning in caught) == 1
    first.save_model()
    assert not torch.equal(tiny.output(first.model), tiny.output(second.model))
    tiny.assert_same_weights(gemcut.load(tmp_path / "run", device="cpu"), first.model)
    with pytest.warns(UserWarning, match="will train"):
        second.train(resume_from_checkpoint=str(tmp_path / "run/checkpoint-2"))
    torch.testing.assert_close(tiny.output(second.model.eval()), tiny.output(first.model.eval()))


@pytest.mark.filterwarnings("error:.*will train")
def test_adapted_and_frozen_models_train_without_that_warning():
    assert adapted(gemcut.quantize(tiny.model(), "int4")).train().training
    assert gemcut.quantize(tiny.model(), "int4").requires_grad_(False).train().training


def test_ddp_sends_packed_weights_once(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    broadcast, sent = dist._broadcast_coalesced, []

    def counting(group, tensors, *rest):
        sent.append(sum(tensor.dtype == torch.uint8 for tensor in tensors))
        return broadcast(group, tensors, *rest)

    monkeypatch.setattr(dist, "_broadcast_coalesced", counting)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        lora = adapted(gemcut.quantize(tiny.model(), "int4"))
        own = torch.nn.Sequential(gemcut.quantize(torch.nn.Linear(6, 8), "fp8"), torch.nn.Linear(8, 8))
        mixture = gemcut.quantize(tiny.model("mixtral").model.layers[0].mlp, "int4")
        for model, inputs in ((lora, tiny.IDS), (own, tiny.IDS.float()), (mixture, torch.randn(1, 5, 64))):
            sent.clear()
            ddp = torch.nn.parallel.DistributedDataParallel(model)
            assert sum(sent) >= 2 * sum(
                hasattr(one, "format") for one in model.modules()
            )  # ranks may start out different
            sent.clear()
            for _ in range(2):
                ddp(inputs)[0].sum().backward()
            assert sum(sent) == 0
            assert all(one.grad is not None for one in model.parameters() if one.requires_grad)
    finally:
        dist.destroy_process_group()


def test_nothing_writes_to_a_packed_weight_in_silence(tmp_path):
    model = gemcut.load(tiny.saved(tmp_path, "qwen2"), "int4", head=True, device="cpu")
    before, values = tiny.output(model), model.lm_head.dequantize()
    for write in (
        lambda: setattr(model.lm_head, "weight", torch.nn.Parameter(values)),
        lambda: setattr(model.lm_head.weight, "data", values),
        lambda: torch.nn.Linear.reset_parameters(model.lm_head),
        lambda: adapted(copy.deepcopy(model), init_lora_weights="pissa"),
    ):
        with warnings.catch_warnings(action="ignore"), pytest.raises(ArgumentError, match="in place"):
            write()
    model.init_weights()
    model.tie_weights()
    assert torch.equal(tiny.output(model), before)


def test_quantising_leaves_adapters_plain():
    model = gemcut.quantize(adapted(tiny.model()), "int4")
    assert len(tiny.packed(model)) == 14 and all(name.endswith("base_layer") for name in tiny.packed(model))


def test_levers_know_a_layer_that_is_quantised_inside_its_adapter():
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"])
    adapted, plain = peft.get_peft_model(tiny.model(), config), tiny.model()
    roles = [
        [layer.policy.role for layer in tiny.packed(gemcut.quantize(model, "int4")).values()]
        for model in (adapted, plain)
    ]
    assert roles[0] == roles[1] != []
