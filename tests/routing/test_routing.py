"""The levers, the layers' roles and the order of precedence. None of it needs a GPU."""

import logging
import os
from dataclasses import FrozenInstanceError, fields, replace

import pytest
import torch
import transformers

from gemcut import GemcutError
from gemcut.availability import Kernel
from gemcut.backend.routes import announce
from gemcut.errors import SlowPathWarning
from gemcut.formats import FORMATS
from gemcut.models.quantizing.selection import is_linear
from gemcut.routing import CublasScope, GemmDispatch, parse_cublas_scope
from gemcut.routing.crossovers import W8A16_INPUTS, W8A16_ROWS, decode_rows
from gemcut.routing.devices import (
    CPU,
    CUBLASLT,
    CUBLASLT_BLOCK_SCALES,
    CUTLASS,
    Device,
    named_gpu,
    present_gpu,
)
from gemcut.routing.experts import Mixture, route_experts
from gemcut.routing.methods import Problem
from gemcut.routing.policy import Policy
from gemcut.routing.roles import Role, role_of
from gemcut.routing.rules import route, row_class

OFF, ALL, FFN = CublasScope.OFF, CublasScope.ALL, CublasScope(ffn=True)
UNDER_THE_UMBRELLA = ["qkvz", "attn_q", "attn_kv", "attn_o"]
SWITCHES = {
    "FP8_SINGLE_SCALE": {"fp8_blockscaled_prefill": False},
    "CUBLAS_FP8": {"cublas_fp8": True},
    "CUTLASS_GEMM": {"cutlass_gemm": True},
    "CUTLASS_NVFP4_GEMM": {f"cutlass_nvfp4_{name}": True for name in ["gemm", *UNDER_THE_UMBRELLA]},
    "CUTLASS_NVFP4_QKVZ": {"cutlass_nvfp4_qkvz": True},
    "CUTLASS_NVFP4_ATTN_Q": {"cutlass_nvfp4_attn_q": True},
    "CUTLASS_NVFP4_ATTN_KV": {"cutlass_nvfp4_attn_kv": True},
    "CUTLASS_NVFP4_ATTN_O": {"cutlass_nvfp4_attn_o": True},
    "CUTLASS_NVFP4_SSM_OUT": {"cutlass_nvfp4_ssm_out": True},
    "BATCH_INVARIANT": {"batch_invariant": True},
}


@pytest.fixture
def from_env(monkeypatch):
    def resolve(**levers):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {f"GEMCUT_{name}": value for name, value in levers.items()})
            return GemmDispatch.from_env()

    return resolve


def test_the_defaults(from_env):
    default = GemmDispatch()
    assert default == GemmDispatch.defaults() == from_env() and hash(default) == hash(from_env())
    assert [field.name for field in fields(default) if getattr(default, field.name) is True] == [
        "fp8_blockscaled_prefill"
    ]
    assert (default.cublas, default.w4a16_variant) == (OFF, 0)
    with pytest.raises(FrozenInstanceError):
        default.cublas_fp8 = True


@pytest.mark.parametrize(("lever", "changes"), SWITCHES.items())
def test_a_switch_sets_its_own_fields_for_exactly_1(from_env, lever, changes):
    assert from_env(**{lever: "1"}) == GemmDispatch(**changes)
    for value in ("0", "", "true", "yes", "01", " 1", "1 "):
        assert from_env(**{lever: value}) == GemmDispatch()


def test_a_projections_lever_does_not_undo_the_umbrella(from_env):
    zeros = {f"CUTLASS_NVFP4_{name.upper()}": "0" for name in UNDER_THE_UMBRELLA}
    assert from_env(CUTLASS_NVFP4_GEMM="1", **zeros) == from_env(CUTLASS_NVFP4_GEMM="1")


@pytest.mark.parametrize(
    ("value", "variant"), [("v1", 1), ("v2", 2), ("v3", 3), ("1", 0), ("V1", 0), ("unknown", 0), (" v1", 0)]
)
def test_the_variant(from_env, caplog, value, variant):
    assert from_env(W4A16_VARIANT=value) == GemmDispatch(w4a16_variant=variant) and not caplog.records


@pytest.mark.parametrize(
    ("field", "labels"),
    [("attn_q", ["q_proj"]), ("attn_kv", ["k_proj", "v_proj"]), ("gemm", ["o_proj", "x"])],
)
def test_the_field_of_a_label(field, labels):
    dispatch = GemmDispatch(**{f"cutlass_nvfp4_{field}": True})
    assert [*filter(dispatch.cutlass_nvfp4_attn_qkv, ["q_proj", "k_proj", "v_proj", "o_proj", "x"])] == labels


@pytest.mark.parametrize(
    ("raw", "scope", "unknown"),
    [
        *((raw, OFF, []) for raw in (None, "", "off", "0", "false")),
        *((raw, ALL, []) for raw in ("all", "ALL", "1", "true", "all,off")),
        *((name, CublasScope(**{name: True}), []) for name in ("ffn", "attn", "ssm", "head")),
        ("ffn,attn", CublasScope(ffn=True, attn=True), []),
        (" ffn , ssm ", CublasScope(ffn=True, ssm=True), []),
        ("ffn,off", FFN, []),
        ("junk", OFF, ["junk"]),
        ("ffn,junk", FFN, ["junk"]),
        ("ffn, FNN ,bogus", FFN, ["fnn", "bogus"]),
        ("x,,É,x", OFF, ["x", "É", "x"]),
    ],
)
def test_the_scope(raw, scope, unknown):
    assert parse_cublas_scope(raw) == (scope, unknown) and scope.any() == (scope != OFF)


def test_what_the_scope_logs(from_env, caplog):
    def logged(**levers):
        caplog.clear()
        with caplog.at_level(logging.INFO, "gemcut"):
            dispatch = from_env(**levers)
        assert dispatch == GemmDispatch(cublas=parse_cublas_scope(levers.get("CUBLAS_GEMM"))[0])
        return [(record.levelname, record.getMessage()) for record in caplog.records]

    assert logged() == []
    assert logged(CUBLAS_GEMM="") == [
        ("INFO", "GEMCUT_CUBLAS_GEMM='': ffn=False attn=False ssm=False head=False (no arm enabled)")
    ]
    (level, warning), info = logged(CUBLAS_GEMM="ffn,Junk")
    assert level == "WARNING" and all(
        word in warning for word in ("ffn,Junk", "['junk']", "attn, ssm and head")
    )
    assert info == ("INFO", "GEMCUT_CUBLAS_GEMM='ffn,Junk': ffn=True attn=False ssm=False head=False")


@pytest.mark.parametrize(
    "make",
    [
        lambda: GemmDispatch(cublas="ffn"),
        lambda: GemmDispatch(w4a16_variant="v1"),
        lambda: GemmDispatch(w4a16_variant=4),
        lambda: GemmDispatch(cublas_fp8="0"),
        lambda: CublasScope(ffn="no"),
        lambda: parse_cublas_scope(["ffn"]),
        lambda: Policy.make(dispatch={"cublas_fp8": True}),
        lambda: Policy.make(impl="triton"),
    ],
)
def test_a_wrong_lever_is_refused(make):
    with pytest.raises(GemcutError):
        make()


ROLES = {
    Role(
        "attn", "q_proj"
    ): "self_attn.q_proj mixer.q_proj attention.self.query SelfAttention.q self_attn.q_b_proj",
    Role(
        "attn", "k_proj"
    ): "self_attn.k_proj temporal_block.k_proj self_attn.kv_a_proj_with_mqa k_proj.linear",
    Role("attn", "v_proj"): "self_attn.v_proj v_proj multi_head_attention.Wv",
    Role(
        "attn", "o_proj"
    ): "self_attn.out_proj attn.c_proj attention.dense attention.output.dense mixer.o_proj",
    Role("attn"): "attention.query_key_value attn.c_attn attn.Wqkv self_attn.gate_proj self_attn.output_gate",
    Role("ffn"): "mlp.gate_proj mlp.c_fc mlp.c_proj fc1 mlp.shared_expert.up_proj experts.7.w2 mixer.up_proj "
    "intermediate.dense output.dense DenseReluDense.wo feed_forward.key shared_mlp.input_linear",
    Role("ssm", "qkvz"): "linear_attn.in_proj_qkvz mixer.in_proj mamba.in_proj temporal_block.linear_x",
    Role("ssm", "ssm_out"): "mixer.out_proj linear_attn.out_proj mamba.out_proj conv.out_proj linear_out",
    Role("ssm"): "linear_attn.in_proj_ba mixer.x_proj",
    Role("head"): "lm_head embed_out lm_head.decoder predictions.decoder",
    Role(): "mlp.gate mlp.router.layer mlp.shared_expert_gate multi_modal_projector.linear_1",
}


@pytest.mark.parametrize(("role", "names"), ROLES.items())
def test_roles(role, names):
    for name in names.split():
        assert role_of(name) == role_of(f"model.layers.3.{name}") == role, name


@pytest.mark.parametrize(
    ("model_type", "families"),
    [
        *((name, "attn ffn head") for name in ("llama", "gpt2", "gpt_neox", "opt", "falcon", "phi3", "mpt")),
        *((name, "ssm head") for name in ("mamba", "mamba2", "falcon_mamba")),
        *((name, "attn ffn ssm head") for name in ("jamba", "qwen3_next", "recurrent_gemma", "falcon_h1")),
    ],
)
def test_every_layer_of_an_architecture_has_a_family(model_type, families):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=8)
        model = transformers.AutoModelForCausalLM.from_config(config)
    names = [name for name, module in model.named_modules() if is_linear(module)]
    kept = [name for name in names if not name.endswith(("router", ".gate", "shared_expert_gate"))]
    assert {role_of(name).family for name in kept} == set(families.split())


def ask(gpu, format, rows=1, name="mlp.up_proj", impl="auto", absent=(), **more):
    traits = {field.name: more.pop(field.name) for field in fields(Problem) if field.name in more}
    problem = replace(Problem(format, 4096, 4096, rows, "bfloat16"), **traits)
    policy = Policy(GemmDispatch(**more), impl, absent=absent).for_layer(name)
    return route(problem, named_gpu(gpu) if isinstance(gpu, str) else gpu, policy)


EVERY_LEVER = {"cublas": ALL, "cublas_fp8": True, "cutlass_gemm": True, "cutlass_nvfp4_gemm": True}


@pytest.mark.parametrize(
    ("gpu", "format", "rows", "levers", "call"),
    [
        ("b200", "nvfp4", 1, EVERY_LEVER | {"w4a16_variant": 1}, "cutlass_nvfp4_sm100"),
        ("rtx5090", "nvfp4", 999, EVERY_LEVER, "cutlass_nvfp4_sm120"),
        ("h100", "dense", 1, EVERY_LEVER, "cutlass_sm90"),
        ("a100", "dense", 999, EVERY_LEVER, "cutlass_sm80"),
        ("h100", "fp8", 999, {"cublas_fp8": True}, "cublaslt_fp8"),
        ("l4", "fp8", 1, {"cublas": FFN}, "cublaslt_fp8"),
        ("h100", "dense", 1, {"cublas": FFN}, "cublaslt"),
        ("h100", "fp8", W8A16_ROWS + 1, {"cublas": CublasScope(attn=True), "w4a16_variant": 1}, "w8a8"),
        ("h100", "fp8", W8A16_ROWS, {}, "wgmma"),
        ("h100", "fp8", 1, {"w4a16_variant": 3}, "decode"),
        ("a100", "fp8", 999, {}, "tiled"),
        ("h100", "int4", decode_rows(hopper=True), EVERY_LEVER, "decode"),
        ("h100", "int4", decode_rows(hopper=True) + 1, {}, "wgmma"),
        ("a100", "nvfp4", decode_rows(hopper=False), {}, "decode"),
        ("a100", "nvfp4", decode_rows(hopper=False) + 1, {}, "tiled"),
        ("b200", "nvfp4", 255, {}, "tiled"),
        ("b200", "nvfp4", 256, {}, "dequantize_and_multiply"),
        ("a100", "int4", 1024, {}, "dequantize_and_multiply"),
        ("a100", "int4", 1024, {"batch_invariant": True}, "tiled"),
        ("a100", "int4", 1024, {"dtype": "float16", "fits_float16": False}, "tiled"),
        ("rtx4090", "int4", 4095, {}, "tiled"),
        ("rtx4090", "int4", 4096, {}, "dequantize_and_multiply"),
        ("h100", "int4", 10**6, {}, "wgmma"),
        ("8.7", "int4", 999, {}, "tiled"),
        ("t4", "int4", 1, {}, "dequantize_and_multiply"),
        ("v100", "fp8", 999, {}, "dequantize_and_multiply"),
        ("h100", "dense", 1, {"cublas": CublasScope(attn=True), "cublas_fp8": True}, None),
        *(
            ("h100", format, rows, {"w4a16_variant": variant}, call)
            for variant, call in enumerate(["decode", "tiled", "wgmma"], 1)
            for format, rows in [("int4", 1), ("nvfp4", 9999)]
        ),
    ],
)
def test_precedence(gpu, format, rows, levers, call):
    chosen = ask(gpu, format, rows, **levers)
    assert (chosen.method and chosen.method.call, chosen.slow, chosen.unhonoured) == (call, False, ())


def test_a_layer_with_few_inputs_keeps_16_bit_activations():
    short, longer = (ask("h100", "fp8", 999, k=k) for k in (W8A16_INPUTS, W8A16_INPUTS + 64))
    assert (short.kernel, longer.kernel) == ("wgmma", "w8a8") and "w8a8" in dict(short.passed_over)


def test_the_single_scale_lever():
    assert ask("h100", "fp8", 999).options == ()
    chosen = ask("h100", "fp8", 999, fp8_blockscaled_prefill=False)
    assert (chosen.kernel, chosen.options) == ("w8a8", (("row_scale", True),))
    assert f"more than {W8A16_ROWS} rows" in chosen.reason and "GEMCUT_FP8_SINGLE_SCALE" in chosen.reason
    assert ask("h100", "fp8", 1, fp8_blockscaled_prefill=False) == ask("h100", "fp8", 1)


@pytest.mark.parametrize("rows", [1, 999])
def test_a_format_that_no_method_lists_takes_no_kernel(rows):
    chosen = ask("h100", "int3", rows, **EVERY_LEVER)
    assert (chosen.kernel, chosen.slow) == ("eager", True) and "no kernel for int3" in chosen.reason


@pytest.mark.parametrize(("format", "small"), [("int4", True), ("fp8", True), ("nvfp4", False)])
def test_wgmma_says_when_float16_makes_its_tiles_small(format, small):
    traits = {"fits_float16": False, "scales_fold_exactly": FORMATS[format].scales_fold_exactly}
    chosen = ask("h100", format, W8A16_ROWS, dtype="float16", **traits)
    assert chosen.kernel == "wgmma" and ("tiles are small" in chosen.reason) == small


@pytest.mark.parametrize(
    ("lever", "moved"),
    [
        ("gemm", "q k v o qkvz ba up head"),
        ("qkvz", "qkvz"),
        ("attn_q", "q"),
        ("attn_kv", "k v"),
        ("attn_o", "o"),
        ("ssm_out", "out"),
    ],
)
def test_each_nvfp4_lever_moves_its_own_projections(lever, moved):
    names = {name: f"self_attn.{name}_proj" for name in "qkvo"} | {
        "qkvz": "linear_attn.in_proj_qkvz",
        "ba": "linear_attn.in_proj_ba",
        "out": "linear_attn.out_proj",
        "up": "mlp.up_proj",
        "head": "lm_head",
    }
    kernels = {
        key: ask("gb10", "nvfp4", 1, name, **{f"cutlass_nvfp4_{lever}": True}) for key, name in names.items()
    }
    assert [key for key, chosen in kernels.items() if chosen.kernel == "cutlass-nvfp4"] == moved.split()


def h100_without(need):
    return replace(named_gpu("h100"), lacks=((need, "it is not installed"),))


@pytest.mark.parametrize(
    ("gpu", "format", "more", "asked", "taken", "why"),
    [
        ("h100", "nvfp4", {"cutlass_nvfp4_gemm": True}, "cutlass-nvfp4", "decode", "fp4_block_scale"),
        ("a100", "int4", {"w4a16_variant": 3}, "wgmma", "decode", "wgmma.bf16 (sm_90)"),
        ("t4", "int4", {"w4a16_variant": 1}, "decode", "dequantize+cublas", "sm_80 or later"),
        ("a100", "fp8", {"cublas_fp8": True}, "cublaslt-fp8", "decode", "sm_89"),
        ("a100", "fp8", {"fp8_blockscaled_prefill": False, "rows": 999}, "w8a8", "tiled", "wgmma.fp8"),
        ("l4", "fp8", {"cublas_fp8": True, "block_scales": True}, "cublaslt-fp8", "decode", "sm_90 only"),
        ("h100", "dense", {"cutlass_gemm": True, "cublas": ALL, "n": 50257}, "cutlass", "cublaslt", "of 8"),
        ("t4", "dense", {"cublas": ALL}, "cublaslt", "torch", "bfloat16"),
        ("h100", "dense", {"cublas": ALL, "dtype": "float32"}, "cublaslt", "torch", "cast the model"),
        (CPU, "int4", {"w4a16_variant": 2}, "tiled", "cpu", "not a CUDA GPU"),
        (h100_without(CUTLASS), "dense", {"cutlass_gemm": True}, "cutlass", "torch", "not installed"),
        (h100_without(CUBLASLT), "dense", {"cublas": ALL}, "cublaslt", "torch", "not installed"),
        (
            h100_without(CUBLASLT_BLOCK_SCALES),
            "fp8",
            {"cublas": ALL, "block_scales": True},
            *("cublaslt-fp8", "decode", "not installed"),
        ),
        ("h100", "fp8", {"cublas": ALL, "batch_invariant": True}, "cublaslt-fp8", "wgmma", "batch-invariant"),
        ("h100", "int4", {"w4a16_variant": 1, "batch_invariant": True}, "decode", "wgmma", "batch-invariant"),
        ("t4", "int4", {"batch_invariant": True}, "tiled", "dequantize+cublas", "sm_80"),
    ],
)
def test_a_lever_that_cannot_be_honoured_is_passed_over_with_the_reason(gpu, format, more, asked, taken, why):
    chosen = ask(gpu, format, **more)
    (message,) = chosen.unhonoured
    assert chosen.kernel == taken and why in dict(chosen.passed_over)[asked]
    assert message.startswith("GEMCUT_") and why in message


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("gpu", "kernel"), [("h200", "wgmma"), ("a10", "tiled"), ("b200", "tiled")])
def test_batch_invariant_mode_takes_one_kernel_at_every_row_count(gpu, kernel, format):
    routes = {ask(gpu, format, rows, batch_invariant=True) for rows in (1, 16, 17, 300)}
    assert [(one.kernel, one.options, one.unhonoured) for one in routes] == [
        (kernel, (("invariant", True),), ())
    ]
    assert ask(gpu, "dense", batch_invariant=True).kernel == "cutlass"


@pytest.mark.parametrize(
    ("capability", "code", "archs", "cls", "kernel"),
    [
        ((9, 0), 90, ("80", "90a"), "sm_90a", "wgmma"),
        ((9, 0), 90, (), "sm_90a", "wgmma"),
        ((9, 0), 80, ("80",), "sm_80", "tiled"),
        ((9, 0), 75, ("75",), "sm_75", "dequantize+cublas"),
        ((10, 0), 90, ("90a",), "sm_90", "tiled"),
        ((12, 1), 120, ("90a", "120f"), "sm_120f", "tiled"),
        ((6, 1), 61, ("61",), "sm_61", "dequantize+cublas"),
    ],
)
def test_the_route_follows_the_code_that_the_core_runs(capability, code, archs, cls, kernel):
    device = present_gpu("GPU", capability, code, archs)
    chosen = ask(device, "int4", 99)
    assert (device.cls, chosen.kernel, device.tested) == (cls, kernel, capability == (9, 0))
    assert ("-DGEMCUT_NO_WGMMA" in dict(chosen.passed_over).get("wgmma", "")) == (
        capability == (9, 0) != divmod(code, 10)
    )


NO_MANY_ROWS = tuple((Kernel(name, f"{name}_kernel"), "as a test") for name in ("tiled", "wgmma"))


@pytest.mark.parametrize(
    ("gpu", "more", "kernel", "slow", "word"),
    [
        (CPU, {}, "cpu", False, "expanded copy"),
        (CPU, {"impl": "eager"}, "cpu", False, "expanded copy"),
        (CPU, {"impl": "c"}, "none", True, "on the CPU"),
        ("h100", {"impl": "c"}, "decode", False, "few rows"),
        ("h100", {"impl": "c", "dtype": "float32"}, "none", True, "cast the model"),
        ("h100", {"impl": "eager"}, "eager", True, "was asked for"),
        ("h100", {"dtype": "float32"}, "eager", True, "cast the model"),
        ("h100", {"rows": 999, "absent": NO_MANY_ROWS}, "dequantize+cublas", False, "dense GEMM"),
        (
            "h100",
            {"rows": 999, "absent": NO_MANY_ROWS, "dtype": "float16", "fits_float16": False},
            *("decode", True, "use bfloat16"),
        ),
        ("t4", {"dtype": "float16", "fits_float16": False}, "eager", True, "use bfloat16"),
        (present_gpu("H100", (9, 0), "there is no nvcc"), {}, "eager", True, "there is no nvcc"),
        (Device("mps"), {}, "eager", True, "not a CUDA GPU"),
    ],
)
def test_fallbacks(gpu, more, kernel, slow, word):
    chosen = ask(gpu, "int4", **more)
    assert (chosen.kernel, chosen.slow) == (kernel, slow) and word in chosen.reason


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("gpu", ["h100", "a100", "rtx5090", "t4"])
def test_layers_may_treat_a_class_of_row_counts_alike(gpu, format):
    for rows in (*range(1, 70), 255, 256, 1023, 1024, 1025, 2047, 4097, 10**6):
        assert ask(gpu, format, rows) == ask(gpu, format, row_class(rows))
    assert len({ask(gpu, "dense", rows, **EVERY_LEVER) for rows in (1, 10**6)}) == 1


@pytest.mark.parametrize(
    ("tokens", "top_k", "hidden", "gpu", "kernel", "said"),
    [
        (1, 8, 2048, "h100", "by-token", "few tokens"),
        (4, 8, 2048, "h100", "by-token", "few tokens"),
        (8, 8, 2048, "a100", "by-token", "few tokens"),
        (8, 8, 2048, "h100", "grouped-wgmma", "the same expert"),
        (16, 8, 2048, "h100", "grouped-wgmma", "the same expert"),
        (16, 8, 2048, "a100", "grouped", "the same expert"),
        (1, 32, 2048, "h100", "grouped-wgmma", "more than 31"),
        (1, 8, 2044, "h100", "in turn", "no multiple of 8"),
        (1, 8, 2048, "t4", "in turn", "sm_80 or later"),
    ],
)
def test_the_route_of_experts(tokens, top_k, hidden, gpu, kernel, said):
    up, down = Problem("int4", 768, hidden, 1, "float16"), Problem("int4", hidden, 768, 1, "float16")
    chosen = route_experts(Mixture((up, up, down), 128), tokens, top_k, named_gpu(gpu), Policy())
    assert chosen.kernel == kernel and said in f"{chosen.reason} {chosen.passed_over}"


def test_experts_take_fp8_activations_only_with_many_tokens_each():
    problem = Problem("fp8", 512, 512, 1, "bfloat16")
    routes = (route_experts(Mixture((problem,) * 3, 8), tokens, 2, named_gpu(gpu), Policy())
              for tokens, gpu in ((96, "h100"), (97, "h100"), (4096, "a100")))  # fmt: skip
    assert [chosen.kernel for chosen in routes] == ["grouped-wgmma", "grouped-w8a8", "grouped"]


def test_experts_outside_float16s_range_keep_their_scales_apart():
    problem = Problem("int4", 512, 512, 1, "float16", fits_float16=False)
    chosen = route_experts(Mixture((problem,) * 3, 8), 999, 2, named_gpu("h100"), Policy())
    assert dict(chosen.options) == {"exact": True} and "bfloat16 is faster" in chosen.reason


@pytest.mark.parametrize("gpu", ["t4", "v100"])
def test_bfloat16_without_its_tensor_cores_warns_and_passes_strict_mode(gpu, monkeypatch):
    monkeypatch.setattr("gemcut.backend.routes._warned", set())
    assert ask(gpu, "int4", dtype="float16").caution is None and ask("a100", "int4").caution is None
    with pytest.warns(SlowPathWarning, match="torch.float16"):
        announce(ask(gpu, "int4"), named_gpu(gpu), Policy(strict=True))


def test_mxfp4_outside_float16s_range_has_no_float16_kernel():
    problem = Problem("mxfp4", 256, 256, 1, "float16", False, True, True, True)
    chosen = route(problem, named_gpu("h100"))
    assert chosen.kernel == "eager" and chosen.slow and "use bfloat16" in chosen.reason
    assert route(replace(problem, dtype="bfloat16"), named_gpu("h100")).kernel == "decode"
    assert route_experts(Mixture((problem,) * 3, 8), 1, 2, named_gpu("h100"), Policy()).kernel == "in turn"
