"""Every architecture, held to transformers' own logits: by references on the CPU, and kernels on a GPU."""

import pytest
import torch
from generation import (
    MODELS,
    OUTPUTS,
    SIZES,
    assert_close_logits,
    assert_same_logits,
    build,
    last_loop,
    limit_of,
    prompt,
    stock,
)
from generation import device as device
from transformers import AutoConfig, AutoModelForCausalLM

import gemcut
from gemcut.engine import architectures, scheduler
from gemcut.engine.parts.base import Unsupported
from gemcut.models import compat
from gemcut.routing.crossovers import FUSED_ROWS

pytestmark = pytest.mark.filterwarnings("ignore::gemcut.SlowPathWarning")
DRIFT_STEPS = 1000
DRIFTS_ON_THE_CPU = (
    "qwen3.5-with-tower",
    "granite-hybrid",
)  # one of each recurrence, and not quantised, for speed


@pytest.mark.parametrize("name", MODELS)
def test_logits_agree_at_each_step(device, name, monkeypatch):
    """Norms and biases are random. The prompts cross pages, windows, chunks and a step's end."""
    monkeypatch.setattr(scheduler, "STEP_TOKENS", 80)
    loop, key, drifts = MODELS[name][2], compat.cache_output(), device == "cuda" or name in DRIFTS_ON_THE_CPU
    model = build(name, device, None if drifts and device == "cpu" else "int4")
    assert_same_logits(model, prompt(model, *range(1, FUSED_ROWS + 2)), 3)
    inputs = prompt(model, 70, 3, 21)
    fast, slow = assert_same_logits(model, inputs, 6)
    assert last_loop(model).kind == loop, last_loop(model).reason

    # A second turn, in which each loop goes on from the cache that the other has left.
    ids = torch.cat((fast.sequences, prompt(model, 9, 9, 9)["input_ids"]), 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 6 + 9), value=1)
    caches = {"fast": {key: slow[key]}, "slow": {key: fast[key]}}
    assert_same_logits(model, {"input_ids": ids, "attention_mask": mask}, 3, caches=caches)
    assert last_loop(model).kind == loop, last_loop(model).reason

    steps = DRIFT_STEPS if loop == "fused" and drifts else 8
    long = model.generate(
        **prompt(model, 5), max_new_tokens=steps, **OUTPUTS, do_sample=True, bad_words_ids=[[199]]
    )
    with torch.no_grad():
        whole = stock(model)(long.sequences).logits[:, 4:-1].float()
    assert_close_logits(long.logits, whole.unbind(1), limit_of(model))


def kind_of_layer(name):
    words = {"attention": "self_attn mixer.o_proj", "recurrent": "linear_attn mamba mixer.out_proj",
             "experts": ".experts"}  # fmt: skip
    if name.endswith(("down_proj", "o_proj", "out_proj", "output_linear", ".experts")):  # each part's last
        return next((kind for kind in words if any(word in name for word in words[kind].split())), "mlp")
    return None


@pytest.mark.parametrize("entry", architectures.families(), ids=lambda entry: entry.model_types[0])
def test_a_registered_architecture_is_tested_and_packs_what_it_lists(entry):
    names = [
        name for name, (kind, _, loop) in MODELS.items() if kind in entry.model_types and loop == "fused"
    ]
    assert {MODELS[name][0] for name in names} == set(entry.model_types), "add a row to MODELS"
    packed = set()
    for name in names:
        model = build(name, "cpu", format=None)
        gemcut.quantize(model, "int8")
        for path, module in model.named_modules():
            if isinstance(module, gemcut.Linear | gemcut.Experts):
                packed.add(kind_of_layer(path))
    assert packed - {None} == set(entry.packed)


def test_llama4s_temperature_follows_the_columns_of_the_batch(device):
    """transformers counts padding there, so a padded batch that gets that far leaves the engine."""
    model = build("llama4", device, floor_scale=4, attn_scale=2.0, num_experts_per_tok=3)
    assert_same_logits(model, prompt(model, 21, 21), 9)
    assert last_loop(model).kind == "fused", last_loop(model).reason
    model.generate(**prompt(model, 21, 6), max_new_tokens=2)
    assert last_loop(model).kind == "stock" and "padding" in last_loop(model).reason


@pytest.mark.parametrize(
    ("name", "size", "taken", "refused"),
    [
        ("llama", "hidden_size", 264, 260),
        ("llama", "intermediate_size", 392, 388),
        ("llama", "head_dim", 512, 520),
        ("llama", "head_dim", 40, 36),
        ("gemma3", "hidden_size", 8192, 8200),
        ("glm4", "hidden_size", 8192, 8200),
        ("nemotron-h-latent", "hidden_size", 8192, 8200),
        ("olmo2", "num_attention_heads", 128, 130),
    ],
)
def test_the_engine_takes_a_size_at_its_limit_and_refuses_one_past_it(name, size, taken, refused):
    def read(value):
        kind, settings, _ = MODELS[name]
        with torch.device("meta"):
            config = AutoConfig.for_model(kind, **SIZES | settings | {size: value})
            return architectures.read(AutoModelForCausalLM.from_config(config))

    read(taken)
    with pytest.raises(Unsupported, match=r"kernels take|not a multiple"):
        read(refused)
