"""Which loop a model and a call take. A setting that a loop does not implement sends them to a slower one."""

import functools
import types

import pytest
import tiny
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from generation import (
    LIMITS,
    MODELS,
    OUTPUTS,
    Follow,
    assert_close_logits,
    assert_loop_is_predicted,
    assert_same_logits,
    build,
    last_loop,
    prompt,
    stock,
    with_lora,
)
from generation import device as device
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import gemcut
from gemcut.core.elementwise import MOST_JUNCTION_WIDTH

pytestmark = pytest.mark.filterwarnings("ignore::gemcut.SlowPathWarning")


def assert_takes_stock_loop(model, reason, **options):
    options = prompt(model, 26, 4) | {"max_new_tokens": 4} | options
    assert torch.equal(model.generate(**options), stock(model).generate(**options))
    assert last_loop(model).kind == "stock" and reason in last_loop(model).reason
    assert reason in str(gemcut.explain(model))


@pytest.mark.parametrize(
    ("part", "change", "reason"),
    [
        ("LlamaMLP", lambda y: y * 1.01, "its logits differ by"),
        ("LlamaRMSNorm", lambda y: y * 1.01, "its logits differ by"),
        ("LlamaMLP", lambda y: y.clamp(max=1000), "it computes clamp"),
    ],
)
def test_a_model_is_fused_for_what_it_computes_and_not_for_its_name(
    device, part, change, reason, monkeypatch
):
    model, kind = build(device=device), getattr(transformers.models.llama.modeling_llama, part)
    assert gemcut.explain(model).loop.kind == "fused"
    monkeypatch.setattr(kind, "forward", lambda self, x, forward=kind.forward: change(forward(self, x)))
    assert_same_logits(model, prompt(model, 5), 3)
    assert last_loop(model).kind == "graph" and reason in last_loop(model).reason


@pytest.mark.parametrize("setting", ["embedding_multiplier", "residual_multiplier", "logits_scaling"])
def test_a_small_multiplier_shows_through_many_blocks(setting):
    def loop(value):
        model = build(
            "unknown-name",
            "cpu",
            None,
            torch.bfloat16,
            num_hidden_layers=40,
            hidden_size=64,
            intermediate_size=64,
            **{setting: value},
        )
        return gemcut.explain(model, gpu="h100").loop.kind

    assert (loop(1.0), loop(1.03)) == ("fused", "graph")


@pytest.mark.parametrize("name", ["deepseek-v3", "glm4-moe-lite"])
def test_the_smaller_twin_of_a_model_with_many_heads_and_experts_shows_a_multiplier(name, monkeypatch):
    def loop():
        return gemcut.explain(model, gpu="h100").loop.kind

    sizes = {"num_attention_heads": 12, "num_key_value_heads": 12, "n_routed_experts": 24}
    model = build(name, "cpu", "int4", torch.bfloat16, **sizes)
    assert loop() == "fused"
    kind = type(model.model.layers[0].self_attn)
    monkeypatch.setattr(
        kind, "forward", lambda *given, own=kind.forward, **named: (1.03 * own(*given, **named)[0], None)
    )
    assert loop() != "fused"


def test_a_sandwich_wider_than_the_junction_kernel_is_not_fused():
    def loop(width):
        model = build(
            "gemma3", "cpu", None, torch.bfloat16, hidden_size=width, num_hidden_layers=1, layer_types=None
        )
        return gemcut.explain(model, gpu="h100").loop

    assert loop(MOST_JUNCTION_WIDTH).kind == "fused"
    wider = loop(MOST_JUNCTION_WIDTH + 64)
    assert wider.kind != "fused" and "hidden size" in wider.reason


@pytest.mark.parametrize("name", ["llama", "llama-gelu"])
def test_a_stray_sliding_window(device, name):
    """Llama's cache obeys the key and its mask does not."""
    assert_takes_stock_loop(build(name, device, sliding_window=16), "sliding window")


@pytest.mark.parametrize("name", ["own", "sdpa"])
def test_a_registered_attention_function(device, name, monkeypatch):
    def last_tokens_only(module, queries, keys, values, mask, **options):
        values = values * (torch.arange(values.shape[2], device=values.device) > 20)[:, None]
        return sdpa_attention_forward(module, queries, keys, values, mask, **options)

    model = build(device=device)
    assert_same_logits(model, prompt(model, 5), 2)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, last_tokens_only)
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, name, sdpa_mask)
    model.set_attn_implementation(name)
    assert_takes_stock_loop(model, "attention function")


def test_calls_that_no_fast_loop_can_serve(device):
    model = build("mistral-window", device)
    mask = prompt(model, 26, 4)["attention_mask"]
    assert_takes_stock_loop(model, "beam search", num_beams=2)
    assert_takes_stock_loop(model, "hidden states", output_hidden_states=True)
    assert_takes_stock_loop(model, "on the right", attention_mask=mask.flip(1))
    assert_takes_stock_loop(
        model, "gaps", attention_mask=mask.index_fill(1, torch.tensor(23, device=device), 0)
    )
    assert_same_logits(model, prompt(model, 26, 4), 2)


def test_phi3_leaves_the_engine_only_for_a_call_that_may_cross_its_original_context(device):
    factors = {"short_factor": [1.5] * 32, "long_factor": [4.0] * 32, "original_max_position_embeddings": 28}
    rope = {"rope_type": "longrope", "rope_theta": 1e4} | factors
    settings = {"original_max_position_embeddings": 28, "partial_rotary_factor": 1.0, "sliding_window": None}
    model = build("phi3", device, rope_parameters=rope, **settings)
    for lengths in [(25, 4), (29, 4), (25, 4)]:
        assert_same_logits(model, prompt(model, *lengths), 4)
    assert_takes_stock_loop(model, "whole text again")


def test_a_plain_model_heeds_impl(tmp_path):
    def loop(impl):
        return gemcut.explain(gemcut.load(tmp_path, device="cpu", impl=impl), gpu="h100").loop

    tiny.saved(tmp_path, dtype=torch.bfloat16)
    assert loop("auto").kind == "fused"
    assert loop("eager").kind == "graph" and "eager" in loop("eager").reason


def test_the_reason_for_not_fusing_names_the_architecture():
    def reason(model):
        gemcut.set_fast_generate(gemcut.quantize(model, "int4"))
        return gemcut.explain(model, gpu="h100").loop.reason

    assert "gpt2" in reason(tiny.model("gpt2", torch.bfloat16))
    renamed = tiny.model("gpt2", torch.bfloat16)
    renamed.config.model_type = "mixtral"
    assert "Mixtral" in reason(renamed)


def test_no_step_runs_ahead_past_a_table_of_learned_positions(device):
    model = gemcut.quantize(
        tiny.model("gpt2", torch.float16 if device == "cuda" else torch.float32).to(device), "int4"
    )
    gemcut.set_fast_generate(model)
    at_the_end = [lambda ids, scores, **more: (ids[:, 0] >= 0) & (ids.shape[1] > 64)]
    ids = torch.full((1, 60), 5, device=device)
    assert model.generate(ids, max_new_tokens=99, eos_token_id=None, stopping_criteria=at_the_end).shape == (
        1,
        65,
    )
    assert last_loop(model).kind == "graph"


def test_replaced_input_preparation_is_honoured(device):
    model, calls = build(device=device), []
    original = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs)
    model.generate(prompt(model, 5)["input_ids"], max_new_tokens=4)
    assert len(calls) == 4 and "generation code of its own" in last_loop(model).reason


def test_hooks_see_every_step(device):
    model, calls = build(device=device), []
    inputs = prompt(model, 5)
    model.generate(**inputs, max_new_tokens=4)
    with model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *seen: calls.append(1)):
        model.generate(**inputs, max_new_tokens=4)
        assert "model.layers.1.mlp.up_proj has a forward hook" in gemcut.explain(model).loop.reason
    assert len(calls) == 4
    assert gemcut.explain(model).loop.kind != "stock"


def test_explain_predicts_the_loop_for_another_gpu():
    model = build(device="cpu", dtype=torch.bfloat16)
    assert gemcut.explain(model).loop.kind == "stock"
    assert gemcut.explain(model, gpu="a100").loop.kind == "fused"
    assert "sm_80" in gemcut.explain(model, gpu="t4").loop.reason
    assert gemcut.explain(build("neox", "cpu", dtype=torch.bfloat16), gpu="h100").loop.kind == "graph"
    with pytest.raises(gemcut.GemcutError, match="has no `generate`"):
        gemcut.set_fast_generate(torch.nn.Linear(2, 2))


@pytest.mark.parametrize("name", ["llama", "llama-gelu"])
def test_training_mode_is_fast_unless_something_drops_out(device, name):
    model = build(name, device).train()
    assert_same_logits(model, prompt(model, 5), 3)
    assert last_loop(model).kind == MODELS[name][2]
    assert gemcut.explain(with_lora(build(name, device)).train()).loop.kind == MODELS[name][2]
    for random in (
        build(name, device, attention_dropout=0.1),
        with_lora(build(name, device), lora_dropout=0.1),
    ):
        assert gemcut.explain(random).loop.kind == MODELS[name][2]
        assert "dropout" in gemcut.explain(random.train()).loop.reason


@pytest.mark.parametrize("name", ["llama", "llama-gelu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_model_that_a_trainer_has_prepared(device, name, dtype):
    """Trainer's mixed precision, over plain weights in either type."""
    model = build(name, device, dtype=dtype)
    model.enable_input_require_grads()
    AcceleratorState._reset_state(True)  # another test's trainer may have set it
    try:
        model = Accelerator(mixed_precision="bf16", cpu=device == "cpu").prepare(model).train()
    finally:
        AcceleratorState._reset_state(True)
    assert "forward" in vars(model)
    inputs, options = prompt(model, 9, 4), {"max_new_tokens": 5} | OUTPUTS
    fast = model.generate(**inputs, **options)
    assert last_loop(model).kind == MODELS[name][2], last_loop(model).reason
    gemcut.set_fast_generate(model, False)
    slow = model.generate(**inputs, **options, logits_processor=[Follow(fast.sequences)])
    assert_close_logits(fast.logits, slow.logits, LIMITS[torch.bfloat16])


def test_gradient_checkpointing_and_autocast_keep_the_engine(device):
    model = build(device=device, dtype=torch.bfloat16)
    inputs = prompt(model, 9, 4)
    expected = model.generate(**inputs, max_new_tokens=5)
    model.gradient_checkpointing_enable()
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(model.train().generate(**inputs, max_new_tokens=5), expected)
    assert last_loop(model).kind == "fused", last_loop(model).reason


def test_only_known_wrappers_of_forward_are_seen_through(device):
    model = build(device=device)
    original_forward = model.forward

    @functools.wraps(type(model).forward)
    def _fused_forward(self, *args, **kwargs):
        return original_forward(*args, **kwargs)

    model.forward = types.MethodType(_fused_forward, model)
    assert "has been replaced" in gemcut.explain(model).loop.reason
    code, home = _fused_forward.__code__, {"__name__": "trl.trainer.utils"}
    model.forward = types.MethodType(
        types.FunctionType(code, home, closure=_fused_forward.__closure__), model
    )
    assert gemcut.explain(model).loop.kind == "fused"


@pytest.mark.parametrize("folder", tiny.all_samples(), ids=lambda folder: folder.name)
def test_explain_for_an_absent_gpu_names_the_loop_that_runs(device, folder, monkeypatch):
    assert_loop_is_predicted(folder, device, monkeypatch)
