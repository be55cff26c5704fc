"""What a layer does in its model, from the names that transformers' architectures give it."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Role:
    family: str | None = None  # a field of `CublasScope`
    projection: str | None = None  # where a lever singles it out: a key of `_ATTENTION` or `_STATE_SPACE`


def _by_name(table: dict[str | None, str]) -> dict[str, str | None]:
    return {name: meaning for meaning, names in table.items() for name in names.split()}


_ATTENTION = _by_name(
    {
        "q_proj": "q_proj q query query_proj query_global wq q_lin q_attn project_q to_q q_a_proj q_b_proj",
        "k_proj": "k_proj k key key_proj key_global wk k_lin project_k kv_proj to_kv "
        "kv_a_proj_with_mqa kv_b_proj",
        "v_proj": "v_proj v value value_proj value_global wv v_lin project_v",
        "o_proj": "o_proj o out_proj out_lin to_out output attention_out dense c_proj proj wo "
        "o_a_proj o_b_proj",
    }
)
_STATE_SPACE = _by_name(
    {
        "qkvz": "in_proj_qkvz in_proj_qkv in_proj_z in_proj linear_x linear_y q_proj k_proj v_proj q k v",
        "ssm_out": "out_proj o_proj linear_out",
    }
)
# Names that say enough by themselves, for a layer whose parents do not.
_LEAVES = _by_name(
    {
        "head": "lm_head embed_out output_projection proj_out generator_lm_head lm_loss",
        "attn": "q_proj k_proj v_proj o_proj qkv_proj query_key_value c_attn wqkv wq wk wv query key value",
        "ffn": "gate_proj up_proj down_proj gate_up_proj fc1 fc2 fc_in fc_out c_fc w1 w2 w3 linear1 linear2 "
        "dense_h_to_4h dense_4h_to_h",
        "ssm": "in_proj_qkvz in_proj_qkv in_proj_z in_proj_ba in_proj_a in_proj_b x_proj dt_proj linear_x "
        "linear_y linear_out",
    }
)
# The nearest module that matches one of these decides, by the first that it matches.
_BLOCKS = {
    None: r"router|^gate$|shared_expert_gate|hyper_connection",
    "ssm": r"linear_att|mamba|ssm|mlstm|delta_?net|^conv$",
    "attn": r"attn|attention",
    "ffn": r"mlp|ffn|feed_?forward|expert|densereludense|^ff\d?$|^intermediate",
    "head": r"^(lm_head|predictions|pred_layer)$",
}
_BARE_HEADS = ("head", "output", "decoder")  # a head only as the model's own child


def role_of(name: str) -> Role:
    """`name` is the module's path, such as "model.layers.0.self_attn.q_proj"."""
    *parents, leaf = [part for part in name.lower().split(".") if not part.isdigit()] or [""]
    if leaf in ("linear", "base_layer") and parents:  # a wrapper's inner layer
        leaf = parents.pop()
    family = _family(parents, leaf)
    return Role(family, {"attn": _ATTENTION, "ssm": _STATE_SPACE}.get(family or "", {}).get(leaf))


def _family(parents: list[str], leaf: str) -> str | None:
    if _LEAVES.get(leaf) == "head" or (leaf in _BARE_HEADS and not parents):
        return "head"
    for part in reversed([*parents, leaf]):
        if part == "mixer":  # hybrids give this name to every kind of block
            return _LEAVES.get(leaf, "ssm")
        for family, pattern in _BLOCKS.items():
            if re.search(pattern, part):
                return family
    if parents[-1:] == ["output"]:  # BERT's second feed-forward layer
        return "ffn"
    return _LEAVES.get(leaf)
