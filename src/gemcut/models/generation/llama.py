"""Reads a model that is built like Llama. Names only say where to look: probe.py checks the sums."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from gemcut.backend.torch.linear import Linear
from gemcut.backend.torch.ops import fused
from gemcut.models.generation.session import Unsupported
from gemcut.models.quantizing.selection import is_peft

_BLOCK = {"self_attn", "mlp", "input_layernorm", "post_attention_layernorm"}
_ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
_HEAD_NORMS = {"q_norm", "k_norm"}
_MLP = {"gate_proj", "up_proj", "down_proj", "act_fn"}
_TRUNK = {"embed_tokens", "layers", "norm", "rotary_emb"}


@dataclass(frozen=True)
class Block:
    module: nn.Module
    attention_norm: Any
    qkv: tuple[Linear, ...]
    attention: fused.Attention
    out: Linear
    mlp_norm: Any
    gate_up: tuple[Linear, ...]
    down: Linear


@dataclass(frozen=True)
class Llama:
    embedding: Any
    rotary: nn.Module
    blocks: tuple[Block, ...]
    norm: Any
    head: nn.Module
    head_size: int


def read(model: Any) -> Llama:
    """Raises `Unsupported` with the first thing that the fused step cannot do."""
    trunk = getattr(model, "model", None)
    if _parts(model) != {"model", "lm_head"} or _parts(trunk) != _TRUNK:
        raise Unsupported("it is not built like Llama")
    assert trunk is not None
    if any(map(is_peft, trunk.modules())):
        raise Unsupported("it has adapters")
    width = trunk.embed_tokens.embedding_dim
    if width % fused.WIDTH_MULTIPLE:
        raise Unsupported(f"its hidden size is not a multiple of {fused.WIDTH_MULTIPLE}")
    blocks = tuple(_block(module, model.config, model.dtype) for module in trunk.layers)
    sizes = {(module.self_attn.head_dim, block.qkv[0].out_features, block.gate_up[0].out_features)
             for module, block in zip(trunk.layers, blocks, strict=True)}  # fmt: skip
    if len(sizes) != 1:
        raise Unsupported("its blocks differ in size")
    head_size = sizes.pop()[0]
    if head_size not in fused.HEAD_SIZES:
        raise Unsupported(f"its heads have {head_size} dimensions, and the kernel takes 64 or 128")
    return Llama(
        trunk.embed_tokens, trunk.rotary_emb, blocks, _norm(trunk.norm, width), model.lm_head, head_size
    )


def epsilon(norm: Any) -> float:
    return norm.variance_epsilon


def _parts(module: nn.Module | None) -> set[str]:
    """Its children, and any weights of its own, which would be something that the fused step lacks."""
    return set() if module is None else {*module._modules, *module._parameters}


def _norm(module: Any, width: int) -> Any:
    if (
        _parts(module) != {"weight"}
        or module.weight.shape != (width,)
        or not hasattr(module, "variance_epsilon")
    ):
        raise Unsupported(f"its {type(module).__name__} is not a plain RMS norm over {width} values")
    return module


def _block(module: Any, config: Any, dtype: Any) -> Block:
    if (
        _parts(module) != _BLOCK
        or _parts(module.mlp) != _MLP
        or _parts(module.self_attn) not in (_ATTENTION, _ATTENTION | _HEAD_NORMS)
        or not all(hasattr(module.self_attn, name) for name in ("head_dim", "scaling"))
    ):
        raise Unsupported("its blocks are not built like Llama's")
    attention, mlp = module.self_attn, module.mlp
    qkv, gate_up = (attention.q_proj, attention.k_proj, attention.v_proj), (mlp.gate_proj, mlp.up_proj)
    if not all(type(layer) is Linear for layer in (*qkv, attention.o_proj, *gate_up, mlp.down_proj)):
        raise Unsupported("some layers of its blocks are not quantised")
    if not fused.can_join(qkv) or not fused.can_join(gate_up):
        raise Unsupported("q, k and v, or gate and up, differ in format or are not multiples of 16 wide")

    head_norm: dict[str, Any] = {}
    if hasattr(attention, "q_norm"):
        query, key = (_norm(norm, attention.head_dim) for norm in (attention.q_norm, attention.k_norm))
        if epsilon(query) != epsilon(key) or not query.weight.dtype == key.weight.dtype == dtype:
            raise Unsupported("its query and key norms differ from each other or from the model's dtype")
        head_norm = {"query_gain": query.weight, "key_gain": key.weight, "epsilon": epsilon(key)}
    window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
    rotary = bool(getattr(attention, "use_rope", True))
    width = qkv[0].in_features
    return Block(
        module,
        _norm(module.input_layernorm, width),
        qkv,
        fused.Attention(attention.scaling, window, rotary, **head_norm),
        attention.o_proj,
        _norm(module.post_attention_layernorm, width),
        gate_up,
        mlp.down_proj,
    )
