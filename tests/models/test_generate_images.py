"""Multimodal models: their own forward runs a prompt with images, and the engine goes on from its cache."""

import pytest
import torch
from generation import IMAGE_TOKEN, MODELS, assert_same_logits, build, last_loop, prompt, stock
from generation import device as device

from gemcut.engine.runner import Runner
from gemcut.models import compat

pytestmark = pytest.mark.filterwarnings("ignore::gemcut.SlowPathWarning")
NAMES = [name for name in MODELS if name.endswith("with-tower")]
NO_MORE_IMAGES = {"bad_words_ids": [[IMAGE_TOKEN]]}


def with_images(model, kind):
    """Two prompts, each with an image of four tokens."""
    inputs, size = prompt(model, 22, 19), 32 if kind in ("mistral3", "llama4") else 16
    inputs["input_ids"].clamp_(max=IMAGE_TOKEN - 1)[:, 5:9] = IMAGE_TOKEN
    marks, images = (inputs["input_ids"] == IMAGE_TOKEN).long(), torch.randn(2, 3, size, size)
    grid = torch.cartesian_prod(torch.arange(4), torch.arange(4))
    more = {
        "gemma3": {"pixel_values": images, "token_type_ids": marks},
        "mistral3": {"pixel_values": images, "image_sizes": torch.full((2, 2), size)},
        "llama4": {"pixel_values": images},
        "gemma4": {
            "pixel_values": torch.rand(2, 16, 192),
            "image_position_ids": grid.expand(2, 16, 2),
            "mm_token_type_ids": marks,
        },
        "qwen3_5": {
            "pixel_values": torch.randn(32, 96),
            "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
            "mm_token_type_ids": marks,
        },
    }[kind]
    more["pixel_values"] = more["pixel_values"].to(model.dtype)
    return inputs | {name: value.to(model.device) for name, value in more.items()}


@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_with_images_and_then_a_turn_without(device, name, monkeypatch):
    model, rows, run, key = build(name, device), [], Runner.run, compat.cache_output()
    inputs = with_images(model, MODELS[name][0])
    fast, slow = assert_same_logits(model, inputs, 5, **NO_MORE_IMAGES)
    assert last_loop(model).kind == "fused"
    assert torch.equal(
        model.generate(**inputs, max_new_tokens=2)[:, :23], stock(model).generate(**inputs, max_new_tokens=1)
    )

    monkeypatch.setattr(Runner, "run", lambda self, *step: rows.append(len(step[2])) or run(self, *step))
    ids = torch.cat((fast.sequences, fast.sequences[:, -3:]), 1)
    text = {
        "input_ids": ids,
        "attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 8), value=1),
    }
    caches = {"fast": {key: fast[key]}, "slow": {key: slow[key]}}
    assert_same_logits(model, text, 3, caches=caches, **NO_MORE_IMAGES)
    assert last_loop(model).kind == "fused" and rows[-3:] == [8, 2, 2]


@pytest.mark.parametrize("name", ["gemma3-with-tower", "qwen3.5-with-tower"])
def test_a_processors_marks_of_no_image_leave_the_prompt_to_the_engine(device, name, monkeypatch):
    model = build(name, device)
    inputs = prompt(model, 12, 9)
    inputs["input_ids"].clamp_(max=IMAGE_TOKEN - 1)
    inputs["token_type_ids" if "gemma" in name else "mm_token_type_ids"] = torch.zeros_like(
        inputs["input_ids"]
    )
    monkeypatch.setattr(compat, "prefill", None)
    assert_same_logits(model, inputs, 3, **NO_MORE_IMAGES)
    assert last_loop(model).kind == "fused"
