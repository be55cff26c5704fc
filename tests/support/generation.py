"""Small models to generate with, and the comparison of a fast loop with the stock one."""

import copy

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import gemcut
from gemcut.models import compat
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
HYBRID = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
DELTA_NET = {**HYBRID, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32,
             "linear_value_head_dim": 48}  # fmt: skip
QWEN_HYBRID = {**DELTA_NET, **QWEN_MIXTURE, "shared_expert_intermediate_size": 64}
GRANITE_HYBRID = {**HYBRID, **MULTIPLIERS, "mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 16,
                  "mamba_chunk_size": 16, "shared_intermediate_size": 64}  # fmt: skip
NEMOTRON = {**MIXTURE, **GLM_ROUTER, "layers_block_type": ["mamba", "moe", "attention", "mamba", "mlp"],
            "mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 32, "n_groups": 2, "chunk_size": 16,
            "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64,
            "time_step_min": 1e-9}  # fmt: skip
GEMMA4 = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 128,
          "hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0}  # fmt: skip
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SMALL_GEMMA4 = {**GEMMA4, "num_hidden_layers": 4, "layer_types": GEMMA4["layer_types"] * 2,
                "num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32,
                "vocab_size_per_layer_input": 200}  # fmt: skip
LATENT = {**MIXTURE, **GLM_ROUTER, "moe_intermediate_size": 32, "first_k_dense_replace": 1, "q_lora_rank": 96,
          "num_key_value_heads": 4, "kv_lora_rank": 128, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16,
          "head_dim": 16, "v_head_dim": 48}  # fmt: skip
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 256,
              "patch_size": 4, "num_position_embeddings": 16}  # fmt: skip
LLAMA4 = {"num_local_experts": 3, "num_experts_per_tok": 1, "intermediate_size_mlp": 128, "moe_layers": [1],
          "no_rope_layers": [1, 0], "attention_chunk_size": 12}  # fmt: skip
IMAGE_TOKEN = 199
# What a multimodal model's config has beside its text model's.
WRAPPERS = {
    "gemma3": {"vision_config": TOWER, "image_token_index": IMAGE_TOKEN, "mm_tokens_per_image": 4},
    "mistral3": {"vision_config": TOWER, "image_token_index": IMAGE_TOKEN},
    "gemma4": {"vision_config": {**TOWER, "num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2,
                                 "position_embedding_size": 8}, "image_token_id": IMAGE_TOKEN},
    "llama4": {"vision_config": {**TOWER, "image_size": 32, "intermediate_size": 128, "vision_output_dim": 32,
                                 "projector_input_dim": 32, "projector_output_dim": 32},
               "image_token_index": IMAGE_TOKEN},
    "qwen3_5": {"vision_config": QWEN_TOWER, "image_token_id": IMAGE_TOKEN},
}  # fmt: skip

# name: model type, settings, and the loop that it takes on a GPU
MODELS = {
    "llama": ("llama", {}, "fused"),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 128}, "fused"),
    "llama3-rope": ("llama", {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0,
                                                  "high_freq_factor": 4.0, **ROPE, **OLD_CONTEXT}}, "fused"),
    "yarn-rope": ("qwen2", {"rope_parameters": {"rope_type": "yarn", **ROPE, **OLD_CONTEXT}}, "fused"),
    "dynamic-rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", **ROPE}}, "fused"),
    "mistral-window": ("mistral", {"sliding_window": 8}, "fused"),
    "ministral": ("ministral", GEMMA_LAYERS, "fused"),
    "qwen2-mixed-windows": ("qwen2", MIXED_LAYERS, "fused"),
    "qwen3": ("qwen3", {"head_dim": 128, "tie_word_embeddings": True}, "fused"),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}, "fused"),
    "llama-small-heads": ("llama", {"head_dim": 24}, "fused"),
    "llama-large-heads": ("llama", {"head_dim": 256, "hidden_size": 224}, "fused"),
    "helium-interleaved-rope": ("helium", {}, "fused"),
    "ernie4.5": ("ernie4_5", {"use_bias": True}, "fused"),
    "gemma3": ("gemma3_text", GEMMA_LAYERS, "fused"),
    "phi3": ("phi3", {"sliding_window": 8, "partial_rotary_factor": 0.75}, "fused"),
    "gemma3-with-tower": ("gemma3", GEMMA_LAYERS, "fused"),
    "mistral3-with-tower": ("mistral3", {"sliding_window": None}, "fused"),
    "unknown-name": ("hyperclovax", {"attention_multiplier": 0.125, "use_post_norm": False}, "fused"),
    "granite": ("granite", MULTIPLIERS, "fused"),
    "ministral3": ("ministral3", {"rope_parameters": {"rope_type": "yarn", **ROPE,
                                                      "llama_4_scaling_beta": 0.1,
                                                      "original_max_position_embeddings": 16}}, "fused"),
    "glm": ("glm", {}, "fused"),
    "glm4": ("glm4", {}, "fused"),
    "exaone4": ("exaone4", GEMMA_LAYERS, "fused"),
    "exaone4-no-windows": ("exaone4", {"sliding_window": None, "layer_types": ["full_attention"] * 2},
                           "fused"),
    "olmo2": ("olmo2", {}, "fused"),
    "olmo3": ("olmo3", GEMMA_LAYERS, "fused"),
    "gemma4": ("gemma4_unified_text", GEMMA4 | KEYS_AS_VALUES, "fused"),
    "gemma4-moe": ("gemma4_text", {**GEMMA4, **KEYS_AS_VALUES, "enable_moe_block": True, "num_experts": 4,
                                   "top_k_experts": 2, "moe_intermediate_size": 32}, "fused"),
    "small-gemma4-with-tower": ("gemma4", SMALL_GEMMA4, "fused"),
    "qwen3.5": ("qwen3_5_text", DELTA_NET | {"linear_num_value_heads": 16}, "fused"),
    "qwen3.5-with-tower": ("qwen3_5", DELTA_NET, "fused"),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN_HYBRID, "fused"),
    "qwen3-next": ("qwen3_next", QWEN_HYBRID, "fused"),
    "nemotron-h": ("nemotron_h", NEMOTRON, "fused"),
    "nemotron-h-latent": ("nemotron_h", NEMOTRON | {"moe_latent_size": 48}, "fused"),
    "granite-hybrid": ("granitemoehybrid", GRANITE_HYBRID | {"num_local_experts": 0}, "fused"),
    "granite-hybrid-moe": ("granitemoehybrid", {**GRANITE_HYBRID, **MIXTURE, "num_local_experts": 4,
                                                "position_embedding_type": "rope"}, "fused"),
    "glm4-moe-lite": ("glm4_moe_lite", LATENT, "fused"),
    "deepseek-v3": ("deepseek_v3", LATENT | {"q_lora_rank": None, "rope_interleave": False}, "fused"),
    "mixtral": ("mixtral", {**MIXTURE, "num_local_experts": 4}, "fused"),
    "qwen2-moe": ("qwen2_moe", {**QWEN_MIXTURE, "shared_expert_intermediate_size": 64, **MIXED_LAYERS},
                  "fused"),
    "qwen3-moe": ("qwen3_moe", {**QWEN_MIXTURE, "norm_topk_prob": True, "mlp_only_layers": [1]}, "fused"),
    "glm4-moe": ("glm4_moe", {**MIXTURE, **GLM_ROUTER, "moe_intermediate_size": 32, "use_qk_norm": True},
                 "fused"),
    "granitemoe": ("granitemoe", {**MIXTURE, **MULTIPLIERS, "num_local_experts": 4}, "fused"),
    "gpt-oss": ("gpt_oss", {**MIXTURE, "num_local_experts": 4, "sliding_window": 8, "swiglu_limit": 1.5},
                "fused"),
    "llama4": ("llama4_text", LLAMA4, "fused"),
    "llama4-with-tower": ("llama4", LLAMA4 | {"use_qk_norm": False, "num_experts_per_tok": 2}, "fused"),
    # Built like Llama, and computing something else.
    "llama-gelu": ("llama", {"hidden_act": "gelu"}, "graph"),
    "multiplier": ("hyperclovax", {"residual_multiplier": 0.99, "use_post_norm": False}, "graph"),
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
    if device == "cuda" and "top_k_experts" in settings:
        settings["top_k_experts"] = settings["num_experts"]
    if name.endswith("with-tower"):
        settings = {"text_config": settings, "tie_word_embeddings": True, **copy.deepcopy(WRAPPERS[kind])}
        maker = transformers.AutoModelForImageTextToText
    model = maker.from_config(AutoConfig.for_model(kind, **settings), dtype=dtype)
    for key, parameter in model.state_dict(keep_vars=True).items():
        if key.endswith("A_log"):  # states that last for a few tokens, and for hundreds
            parameter.data = torch.linspace(-6, 0, len(parameter), dtype=parameter.dtype)
        elif key.endswith("conv1d.weight"):
            parameter.data.normal_(std=0.5)
        elif key.endswith(("bias", "layer_scalar")) or (
            parameter.dim() == 1 and parameter.requires_grad
        ):  # gains of one and biases of zero would hide mistakes
            parameter.data += torch.randn_like(parameter) / 4
        if key.endswith("q_norm.weight") and kind.startswith("gemma4"):  # its scores have no other scale
            parameter.data *= len(parameter) ** -0.5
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


def assert_same_logits(model, inputs, tokens=12, limit=None, caches=None, **more):
    """`caches` may have further inputs for the "fast" and for the "slow" loop."""
    caches = caches or {"fast": {}, "slow": {}}
    options = {"max_new_tokens": tokens} | OUTPUTS | more
    twin = stock(model)  # first, since a dynamic rotary embedding remembers the longest call
    fast = model.generate(**inputs, **options, **caches["fast"], do_sample=True)
    assert last_loop(model).kind != "stock", last_loop(model).reason
    slow = twin.generate(**inputs, **options, **caches["slow"], logits_processor=[Follow(fast.sequences)])
    assert len(fast.logits) == tokens
    assert_close_logits(fast.logits, slow.logits, limit or limit_of(model))
    return fast, slow


def assert_close_logits(ours, theirs, limit):
    ours, theirs = torch.stack(ours), torch.stack(theirs)
    errors = (ours - theirs).norm(dim=2) / theirs.norm(dim=2)
    assert errors.max() <= limit, (
        f"the errors reach {errors.max():.2g}, and their median is {errors.median():.2g}"
    )


def limit_of(model):
    """A recurrent layer norms its output, however small, so now and then it magnifies a rounding.

    In float16 the stock loop's own logits then stray three times as far from float32's as Llama's do.
    """
    is_recurrent = any(name.endswith("A_log") for name, _ in model.named_parameters())
    is_delta_net = any(name.endswith("linear_attn") for name, _ in model.named_modules())
    return LIMITS[model.dtype] * (
        5 if is_delta_net else 3 if is_recurrent and model.dtype != torch.float32 else 1
    )


def assert_same_states(ours, theirs, limit):
    """Of two recurrent layers of transformers' caches."""
    for one, other in zip(compat.recurrent_state(ours), compat.recurrent_state(theirs), strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        assert (one - other).float().norm() <= limit * other.float().norm()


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
