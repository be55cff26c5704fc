"""`calibration=` in `load` and `quantize`."""

import copy
import gc
import pickle
import weakref

import pytest
import texts
import tiny
import torch

import gemcut
from gemcut.errors import ArgumentError, CalibrationWarning
from gemcut.models import shadow
from gemcut.models.calibration import blockwise, calibrate, writing
from gemcut.models.corpus.windows import Reader

pytestmark = pytest.mark.filterwarnings("error::gemcut.errors.CalibrationWarning")


def tokens(rows, seed):
    """From a few of the vocabulary's, so that the activations have a structure to learn."""
    return torch.randint(3, 15, (rows, 32), generator=torch.Generator().manual_seed(seed))


def data(device="cpu", **options):
    return gemcut.Calibration(tokens(48, 0), tokens=48 * 32, device=device, **options)


def divergence(model, original):
    ours, theirs = (tiny.output(one, tokens(16, 1)).log_softmax(-1) for one in (model, original))
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


@pytest.fixture
def folder(tmp_path):
    texts.byte_tokenizer().save_pretrained(tiny.saved(tmp_path / "plain", vocab_size=258))
    return tmp_path / "plain"


@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        ("llama", "int4", {}),
        ("llama", "nvfp4", {}),
        ("llama", "mxfp4", {"head": "fp8"}),
        ("qwen2", "int4", {"head": True, "group_size": -1}),  # a tied head
        ("gpt2", "int4", {"symmetric": True}),
        ("falcon", "int4", {"skip": "h.0"}),  # its blocks return tuples
        ("qwen2_moe", "int4", {}),
        ("granitemoe", "nvfp4", {}),
        ("gpt_oss", "mxfp4", {}),
        ("llama4_text", "int4", {}),
        ("nemotron_h", "int4", {}),
    ],
)
def test_it_comes_closer_in_the_same_layout(kind, format, options, device):
    original = tiny.model(kind).to(device)
    plain = gemcut.quantize(copy.deepcopy(original), format, **options)
    ours = gemcut.quantize(copy.deepcopy(original), format, calibration=data(device), **options)
    assert divergence(ours, original) < 0.8 * divergence(plain, original)
    layouts = [
        {name: one.packed.layout for name, one in tiny.packed(model).items()} for model in (ours, plain)
    ]
    assert layouts[0] == layouts[1]
    torch.testing.assert_close(dict(ours.named_parameters()), dict(plain.named_parameters()), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_load_gives_what_quantize_does_and_it_is_saved(tmp_path, kind):
    folder = tiny.saved(tmp_path / "plain", kind, torch.bfloat16)
    loaded = gemcut.load(folder, "nvfp4", calibration=data(), device="cpu")
    tiny.assert_same_weights(
        gemcut.quantize(gemcut.load(folder, device="cpu"), "nvfp4", calibration=data()), loaded
    )
    gemcut.save(pickle.loads(pickle.dumps(loaded)), tmp_path / "out")
    tiny.assert_same_weights(gemcut.load(tmp_path / "out", device="cpu"), loaded)
    card = (tmp_path / "out/README.md").read_text()
    assert "GPTQ" in card and "1,536" in card
    if kind == "llama":
        attention = loaded.model.layers[0].self_attn
        scales = {
            float(one.quantized().global_scale)
            for one in (attention.q_proj, attention.k_proj, attention.v_proj)
        }
        assert len(scales) == 1


def test_its_own_text_repeats_from_a_seed_and_draws_on_no_shared_generator(folder, device):
    def made(seed):
        settings = gemcut.Calibration(tokens=512, seed=seed, device=device)
        return gemcut.load(folder, "int4", calibration=settings, device=device, dtype="bfloat16")

    state, (first, again, other) = torch.get_rng_state(), map(made, (0, 0, 1))
    tiny.assert_same_weights(first, again)
    assert not torch.equal(tiny.output(first), tiny.output(other))
    assert torch.equal(state, torch.get_rng_state())


def test_it_writes_through_the_chat_template_from_its_own_distribution():
    model = tiny.model(vocab_size=258, max_position_embeddings=128, initializer_range=0.5)
    model.generation_config.update(repetition_penalty=5.0, do_sample=True, top_k=1)
    reader = Reader.of(model.config, texts.byte_tokenizer)
    rows = torch.tensor(writing.write(model, reader, 9 * 128, 0, torch.device("cpu")))
    assert rows.shape == (9, 128) and reader.tokenizer.decode(rows[0]).startswith("<|im_start|>user\n")
    free = rows[2::3]
    log_p = tiny.output(model, free)[:, :-1].log_softmax(-1)
    surprise, entropy = -log_p.gather(2, free[:, 1:, None]).mean(), -(log_p.exp() * log_p).sum(-1).mean()
    assert abs(surprise / entropy - 1) < 0.15


def test_a_file_gives_what_its_texts_do(folder, tmp_path):
    text = " ".join(f"{number} squared is {number**2}." for number in range(60))
    (tmp_path / "data.txt").write_text(text)
    with pytest.warns(CalibrationWarning, match="too few"):
        models = [
            gemcut.load(folder, "int4", calibration=one, device="cpu")
            for one in (tmp_path / "data.txt", [text])
        ]
    tiny.assert_same_weights(*models)


def test_layers_with_one_input_have_one_hessian(monkeypatch):
    shapes, real = [], blockwise.Moments
    monkeypatch.setattr(
        blockwise, "Moments", lambda weight: shapes.append(tuple(weight.shape)) or real(weight)
    )
    gemcut.quantize(tiny.model(num_hidden_layers=1), "int4", calibration=data())
    assert shapes == [(128, 64), (64, 64), (192, 64), (64, 96)]


def test_the_copy_of_a_block_is_freed_without_the_garbage_collector(monkeypatch):
    """Or a model would pile up on the GPU, block by block."""
    copies, alive, real = [], [], shadow.shadow

    def watched(module, *args, **kwargs):
        twin = real(module, *args, **kwargs)
        if hasattr(twin, "mlp"):
            copies.append(weakref.ref(twin.mlp.experts.down_proj))
            alive.append(sum(one() is not None for one in copies))
        return twin

    for module in (shadow, blockwise):
        monkeypatch.setattr(module, "shadow", watched)
    gc.disable()
    try:
        gemcut.quantize(tiny.model("mixtral", num_hidden_layers=5), "int4", calibration=data())
    finally:
        gc.enable()
    assert len(alive) == 15 and max(alive) == 2  # plain, and partly quantised


def test_idle_experts_and_dead_inputs_are_reported():
    model = tiny.model("gpt_oss", num_hidden_layers=1)
    model.model.layers[0].mlp.router.bias.data[1] = -100
    model.model.layers[0].input_layernorm.weight.data[3] = 0
    with pytest.warns(CalibrationWarning) as caught:
        gemcut.quantize(model, "int4", calibration=data())
    said = [str(warning.message) for warning in caught]
    assert any(one.startswith("1 ") and "model.layers.0.mlp.experts" in one for one in said)
    assert any(one.startswith("3 ") and "zero" in one and "q_proj" in one for one in said)
    assert tiny.output(model).isfinite().all() and {warning.filename for warning in caught} == {__file__}


def test_ctrl_c_leaves_the_model_as_it_was(monkeypatch):
    model, calls, real = tiny.model().train(), iter(range(9)), blockwise.set_matrices

    def look():
        modules = [
            (name, id(one), one.training, len(one._forward_pre_hooks), set(vars(one)))
            for name, one in model.named_modules()
        ]
        return modules, [(id(one), one.requires_grad, one.grad, one.tolist()) for one in model.parameters()]

    def interrupt(*args):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        real(*args)

    before = look()
    monkeypatch.setattr(blockwise, "set_matrices", interrupt)
    with pytest.raises(KeyboardInterrupt):
        gemcut.quantize(model, "int4", calibration=data())
    assert look() == before


def test_the_callers_modes_change_nothing():
    original = tiny.model(attention_dropout=0.5)
    expected = gemcut.quantize(copy.deepcopy(original), "int4", calibration=data())
    with torch.inference_mode(), torch.autocast("cpu"):
        ours = gemcut.quantize(copy.deepcopy(original).train(), "int4", calibration=data())
    tiny.assert_same_weights(ours, expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "fp8"}, "serves int4, nvfp4, mxfp4"),
        ({"format": None}, "give a `format`"),
        ({"weights": "random"}, "nothing to calibrate"),
        ({"source": tiny.SAMPLES / tiny.GPTQ}, "already quantised"),
        ({"calibration": "Some text, and no file."}, "pass texts in a list"),
        ({"calibration": [[1, 999]]}, "token 999"),
    ],
)
def test_load_refuses_before_it_reads_weights(folder, monkeypatch, options, cause):
    monkeypatch.setattr("gemcut.models.loading.fill.Filler.run", pytest.fail)
    with pytest.raises(ArgumentError, match=cause):
        gemcut.load(**{"source": folder, "format": "int4", "calibration": "self"} | options)


def test_what_cannot_be_calibrated():
    with pytest.raises(ArgumentError, match="causal language model"):
        gemcut.quantize(torch.nn.Sequential(torch.nn.Linear(32, 32)), "int4", calibration=data())
    with pytest.raises(ArgumentError, match="tokenizer is unknown"):
        gemcut.quantize(tiny.model(), "int4", calibration="self")
    model = tiny.model()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ArgumentError, match=r"layers\.1\.mlp\.up_proj: there is a NaN"):
        gemcut.quantize(model, "int4", calibration=data())
    for options in ({"tokens": 3}, {"seed": -1}, {"device": "tpu"}, {"tokenizer": "gpt2"}):
        with pytest.raises(ArgumentError, match=next(iter(options))):
            gemcut.Calibration(**options)


@pytest.mark.gpu
def test_a_model_on_the_cpu_visits_the_gpu_a_block_at_a_time(monkeypatch):
    original = tiny.model("mixtral", hidden_size=256, intermediate_size=512, num_hidden_layers=40)
    monkeypatch.setattr(calibrate, "free_bytes", lambda device: 0)
    size, _ = sum(one.nbytes for one in original.parameters()), gc.collect()
    gemcut.quantize(tiny.model(), "int4", calibration=data("cuda"))  # cuBLAS takes its workspaces
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours = gemcut.quantize(copy.deepcopy(original), "int4", calibration=data("cuda"))
    assert 0 < torch.cuda.max_memory_allocated() - before < size and torch.cuda.memory_allocated() <= before
    assert ours.device.type == "cpu"
    assert divergence(ours, original) < divergence(gemcut.quantize(copy.deepcopy(original), "int4"), original)
