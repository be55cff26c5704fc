"""Small models to generate with, and the comparison of a fast loop with the stock one."""

import copy

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import gemcut
from gemcut.models.generation import decoder

SIZES = {"vocab_size": 200, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2,
         "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 2048,
         "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.06}  # fmt: skip
LIMITS = {torch.float32: 1e-5, torch.bfloat16: 4e-2, torch.float16: 6e-3}
OUTPUTS = {"return_dict_in_generate": True, "output_logits": True}
ROPE = {"rope_theta": 1e4, "factor": 4.0}
OLD_CONTEXT = {"original_max_position_embeddings": 512}
MIXED_LAYERS = {
    "sliding_window": 8,
    "use_sliding_window": True,
    "layer_types": ["full_attention", "sliding_attention"],
}

GEMMA_LAYERS = {"sliding_window": 8, "layer_types": MIXED_LAYERS["layer_types"]}
MIXTURE = {"num_experts_per_tok": 2, "intermediate_size": 64}
QWEN_MIXTURE = {**MIXTURE, "num_experts": 4, "moe_intermediate_size": 32}
GLM_ROUTER = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
MULTIPLIERS = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0,
               "attention_multiplier": 0.125}  # fmt: skip
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
         "image_size": 16, "patch_size": 8}  # fmt: skip

# name: model type, settings, and the loop that it takes on a GPU
MODELS = {
    "llama": ("llama", {}, "fused"),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 128}, "fused"),
    "llama3-rope": ("llama", {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0,
                                                  "high_freq_factor": 4.0, **ROPE, **OLD_CONTEXT}}, "fused"),
    "yarn-rope": ("qwen2", {"rope_parameters": {"rope_type": "yarn", **ROPE, **OLD_CONTEXT}}, "fused"),
    "dynamic-rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", **ROPE}}, "fused"),
    "mistral-window": ("mistral", {"sliding_window": 8}, "fused"),
    "qwen2-mixed-windows": ("qwen2", MIXED_LAYERS, "fused"),
    "qwen3": ("qwen3", {"head_dim": 128, "tie_word_embeddings": True}, "fused"),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}, "fused"),
    "llama-small-heads": ("llama", {"head_dim": 24}, "fused"),
    "llama-large-heads": ("llama", {"head_dim": 256, "hidden_size": 224}, "fused"),
    "helium-interleaved-rope": ("helium", {}, "fused"),
    "gemma3": ("gemma3_text", GEMMA_LAYERS, "fused"),
    "phi3": ("phi3", {"sliding_window": 8, "partial_rotary_factor": 0.75}, "fused"),
    "gemma3-with-tower": ("gemma3", GEMMA_LAYERS, "fused"),
    "mistral3-with-tower": ("mistral3", {"sliding_window": None}, "fused"),
    "unknown-name": ("granite", {"attention_multiplier": 0.125}, "fused"),
    "mixtral": ("mixtral", {**MIXTURE, "num_local_experts": 4}, "fused"),
    "qwen2-moe": ("qwen2_moe", {**QWEN_MIXTURE, "shared_expert_intermediate_size": 64, **MIXED_LAYERS},
                  "fused"),
    "qwen3-moe": ("qwen3_moe", {**QWEN_MIXTURE, "norm_topk_prob": True, "mlp_only_layers": [1]}, "fused"),
    "glm4-moe": ("glm4_moe", {**MIXTURE, **GLM_ROUTER, "moe_intermediate_size": 32, "use_qk_norm": True},
                 "fused"),
    "granitemoe": ("granitemoe", {**MIXTURE, **MULTIPLIERS, "num_local_experts": 4}, "fused"),
    "gpt-oss": ("gpt_oss", {**MIXTURE, "num_local_experts": 4, "sliding_window": 8, "swiglu_limit": 1.5},
                "fused"),
    # Built like Llama, and computing something else.
    "llama-gelu": ("llama", {"hidden_act": "gelu"}, "graph"),
    "granite": ("granite", {"residual_multiplier": 0.99, "attention_multiplier": 0.125}, "graph"),
    "gemma2": ("gemma2", {"sliding_window": 8}, "graph"),
    "neox": ("gpt_neox", {"num_key_value_heads": 4}, "graph"),
}  # fmt: skip


def build(name="llama", device="cuda", format="int4", dtype=None, skip=(), **changes):
    kind, settings, _ = MODELS[name]
    dtype = dtype or (torch.float16 if device == "cuda" else torch.float32)
    settings, maker = SIZES | copy.deepcopy(settings) | changes, AutoModelForCausalLM
    if device == "cuda" and "num_experts_per_tok" in settings:
        # All experts, so that no rounding changes the choice.
        counts = [settings.get(key, 0) for key in ("num_experts", "num_local_experts", "n_routed_experts")]
        settings |= {"num_experts_per_tok": max(counts), "topk_group": settings.get("n_group")}
    if name.endswith("with-tower"):
        more = {"image_token_index": 199, "mm_tokens_per_image": 4, "tie_word_embeddings": True}
        settings = {"text_config": settings, "vision_config": dict(TOWER), **more}
        maker = transformers.AutoModelForImageTextToText
    model = maker.from_config(AutoConfig.for_model(kind, **settings), dtype=dtype)
    for key, parameter in model.state_dict(keep_vars=True).items():
        if key.endswith("bias") or (
            parameter.dim() == 1 and parameter.requires_grad
        ):  # gains of one and biases of zero would hide mistakes
            parameter.data += torch.randn_like(parameter) / 4
    model.to(device).eval()
    if format:
        gemcut.quantize(model, format, skip=skip)
    gemcut.set_fast_generate(model)
    return model


@pytest.fixture
def device(device, monkeypatch):
    """On the CPU the loops are the same, over the ops' references and without graphs."""
    if device == "cpu":
        monkeypatch.setattr(decoder, "on_gpu", lambda model: True)
    return device


def stock(model):
    twin = copy.deepcopy(model)
    gemcut.set_fast_generate(twin, False)
    return twin


def prompt(model, *lengths):
    longest = max(lengths)
    mask = (torch.arange(longest) >= longest - torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(2, 200, mask.shape) * mask
    return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}


def last_loop(model):
    return gemcut.explain(model).last_loop


class Follow(transformers.LogitsProcessor):
    """Forces given sequences, so that two loops are compared on the same tokens despite near ties."""

    def __init__(self, sequences):
        self.sequences = sequences

    def __call__(self, input_ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(
            1, self.sequences[:, input_ids.shape[1], None], 0.0
        )


def assert_same_logits(model, inputs, tokens=12, limit=None, **more):
    options = {"max_new_tokens": tokens} | OUTPUTS | more
    twin = stock(model)  # first, since a dynamic rotary embedding remembers the longest call
    fast = model.generate(**inputs, **options, do_sample=True)
    assert last_loop(model).kind != "stock", last_loop(model).reason
    slow = twin.generate(**inputs, **options, logits_processor=[Follow(fast.sequences)])
    assert len(fast.logits) == tokens
    assert_close_logits(fast.logits, slow.logits, limit or LIMITS[model.dtype])
    return fast, slow


def assert_close_logits(ours, theirs, limit):
    ours, theirs = torch.stack(ours), torch.stack(theirs)
    assert ((ours - theirs).norm(dim=2) / theirs.norm(dim=2)).max() <= limit


def with_lora(model, **options):
    import peft

    options = {"target_modules": "all-linear", "r": 8, "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options)).eval()


def assert_loop_is_predicted(folder, device, monkeypatch):
    options = {"dtype": torch.bfloat16, "expand": True}
    predicted = gemcut.explain(gemcut.load(folder, device="cpu", **options), gpu="h100").loop
    model = gemcut.load(folder, device=device, **options)
    monkeypatch.setattr(decoder, "on_gpu", lambda model: True)
    model.generate(torch.tensor([[5, 6, 7, 8]], device=device), max_new_tokens=3, do_sample=False)
    if device == "cpu" and "router's choice" in predicted.reason:
        return  # which holds up no loop here
    assert last_loop(model) == predicted
