"""What is particular to recurrent states and to latents in `generate`."""

import pytest
import torch
import transformers
from generation import assert_same_logits, build, last_loop, prompt, stock, with_lora
from generation import device as device
from reference import KINDS

import gemcut
from gemcut.errors import ArgumentError
from gemcut.models import compat

pytestmark = pytest.mark.filterwarnings("ignore::gemcut.SlowPathWarning")


@pytest.mark.parametrize("shown", [False, True])
def test_several_answers_share_one_prompts_state(device, shown):
    model = build("qwen3.5", device)
    inputs, options = (
        prompt(model, 20, 7),
        {"do_sample": True, "num_return_sequences": 3, "max_new_tokens": 5},
    )
    seen = []
    out = model.generate(
        **inputs,
        **options,
        return_dict_in_generate=shown,
        logits_processor=[lambda _, x: seen.append(x.clone()) or x],
    )
    ids, mask = out.sequences if shown else out, inputs["attention_mask"].repeat_interleave(3, 0)
    mask = torch.nn.functional.pad(mask, (0, 5), value=1)
    assert last_loop(model).kind == "fused" and len({tuple(row) for row in ids.tolist()}) == 6
    with torch.no_grad():
        exact = stock(model)(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    torch.testing.assert_close(
        torch.stack(seen, 1), exact[:, 19:-1].float(), atol=1e-4 if device == "cpu" else 5e-2, rtol=0
    )


@pytest.mark.parametrize("skip", [["in_proj_a", "in_proj_b"], ["linear_attn"]], ids=len)
def test_projections_may_stay_plain(device, skip):
    model = build("qwen3.5", device, skip=skip)
    assert_same_logits(model, prompt(model, 20, 3), 4)
    assert last_loop(model).kind == "fused" and "decode-plain" in str(gemcut.explain(model))


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h"])
def test_an_adapter_and_new_weights_are_followed(device, name):
    model = with_lora(build(name, device), target_modules=["in_proj_qkv", "in_proj", "q_proj"])
    for _ in range(2):
        assert_same_logits(model, prompt(model, 9), 3)
        assert last_loop(model).kind == "fused"
        for key, parameter in model.named_parameters():
            if key.endswith(("A_log", "conv1d.weight")):
                parameter.data.mul_(0.5)


def test_a_masked_token_in_mid_text_is_left_to_the_stock_loop(device):
    model = build("qwen3.5", device)
    inputs = prompt(model, 12) | {"max_new_tokens": 3}
    inputs["attention_mask"][0, 5] = 0
    assert torch.equal(model.generate(**inputs), stock(model).generate(**inputs))
    assert last_loop(model).kind == "stock" and "gaps" in last_loop(model).reason


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("qwen3.5", {"linear_value_head_dim": 256}, "multiples of 8 up to 128"),
        ("qwen3.5", {"linear_conv_kernel_dim": 3}, "4 taps"),
        ("glm4-moe-lite", {"kv_lora_rank": 640}, "up to 512 and 64"),
    ],
)
def test_what_the_kernels_do_not_take_is_named(name, changes, reason):
    loop = gemcut.explain(build(name, "cpu", dtype=torch.bfloat16, **changes), gpu="h100").loop
    assert loop.kind != "fused" and reason in loop.reason


def test_the_probe_does_not_call_the_kernels_of_other_packages(monkeypatch):
    """transformers 5.17 hands them a CPU's tensors too."""
    home = transformers.models.qwen3_5.modeling_qwen3_5
    wrapper = compat.plain_function(home.torch_chunk_gated_delta_rule)
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__, strict=True))
    monkeypatch.setattr(cells["implementation"], "cell_contents", None)
    assert gemcut.explain(build("qwen3.5", "cpu", dtype=torch.bfloat16), gpu="h100").loop.kind == "fused"


def test_latents_are_not_cached_in_fp8_and_their_projection_takes_no_adapter():
    model = build("glm4-moe-lite", "cpu", dtype=torch.bfloat16)
    with pytest.raises(ArgumentError, match="leave out `kv_cache`"):
        gemcut.Engine(model, "fp8")
    assert (
        "kv_b_proj" in gemcut.explain(with_lora(model, target_modules=["kv_b_proj"]), gpu="h100").loop.reason
    )


@pytest.mark.parametrize("kind", ["plain", "int4-act-order", "fp8-block"])
def test_the_latents_projection_may_be_of_any_kind(device, kind):
    model = build("glm4-moe-lite", device, skip=["kv_b_proj"])
    for attention in (layer.self_attn for layer in model.model.layers if kind != "plain"):
        weight = KINDS[kind](*attention.kv_b_proj.weight.shape)
        attention.kv_a_layernorm.weight.data /= 12 * float(weight.dequantize().std())
        attention.kv_b_proj = gemcut.Linear(weight.to(device))
    assert_same_logits(model, prompt(model, 20, 3), 4)
    assert last_loop(model).kind == "fused"
