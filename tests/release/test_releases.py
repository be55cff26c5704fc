"""What past releases saved still opens and gives the same outputs, and what they offered is still there."""

import inspect
import io
import json
import pickle
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import typer.main
from safetensors.torch import load_file

import gemcut
from gemcut.cli import app
from gemcut.models import moved

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/interface.json"))
FOLDERS = sorted(file.parent for release in RELEASES for file in release.glob("*/config.json"))
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
every_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: f"{path.parent.name}-{path.name}")

# Every name of gemcut's that a pickle of release 0.2.0, or of an earlier one, can hold.
PICKLED_NAMES = {
    "backend.torch.linear.Linear",
    "backend.torch.dense.DenseLinear",
    "backend.jax.weight._restore",
    "backend.jax.weight._stack",
    "checkpoints.source.Source",
    "models.conv1d.DenseConv1D",
    "models.experts.Experts",
    "models.swap._SavePretrained",
    "models.swap._refuse_save_pretrained",
    "models.decoding.decoder.Decoder",
    "models.decoding.switch._blank_model",
}


def expected(release):
    return load_file(release / "expected.safetensors")


def interface(release):
    return json.loads((release / "interface.json").read_text())


def assert_same_logits(model, folder):
    frozen = expected(folder.parent)
    with torch.no_grad():
        torch.testing.assert_close(model(frozen["ids"]).logits, frozen[folder.name], rtol=0, atol=1e-4)


@every_folder
def test_a_saved_folder_opens(folder):
    assert_same_logits(gemcut.load(folder, device="cpu"), folder)


@every_folder
def test_a_state_dict_loads(folder):
    model = gemcut.load(folder, device="cpu")
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for tensor in state.values():
        if tensor.is_floating_point() and tensor.dim():
            tensor.view(torch.uint8).zero_()
    model.load_state_dict(state)
    with pytest.raises(AssertionError):
        assert_same_logits(model, folder)
    model.load_state_dict(load_file(folder.with_name(f"{folder.name}.state")))
    assert_same_logits(model, folder)


@every_release
def test_layers_unpickle_and_take_their_state(release):
    frozen, states = expected(release), torch.load(release / "layers.state")
    for name, layer in pickle.loads((release / "layers.pickle").read_bytes()).items():
        torch.testing.assert_close(layer(frozen["x"]), frozen[f"layer {name}"], rtol=0, atol=1e-4)
        if isinstance(layer, gemcut.Linear):
            other = gemcut.Linear.from_float(torch.ones(8, 160), "int4", states[name].get("bias"))
            other.load_state_dict(states[name])
            assert torch.equal(other.dequantize(), layer.dequantize()), name


@every_release
def test_jax_weights_unpickle(release):
    import jax

    weight, stack = pickle.loads((release / "jax.pickle").read_bytes())
    values = pickle.loads((release / "layers.pickle").read_bytes())["int4-zeros"].dequantize().numpy()
    np.testing.assert_array_equal(weight.dequantize(), values)
    np.testing.assert_array_equal(jax.tree.map(lambda leaf: leaf[1], stack).dequantize(), values)


@every_release
def test_a_model_unpickles_and_generates(release):
    if (written := interface(release)["transformers"]) != transformers.__version__:
        pytest.skip(f"the pickle also holds objects of transformers {written}")
    model, frozen = pickle.loads((release / "model.pickle").read_bytes()), expected(release)
    assert_same_logits(model, release / "mixtral-int4")
    assert torch.equal(model.generate(frozen["ids"], max_new_tokens=4, do_sample=False), frozen["tokens"])
    assert_same_logits(pickle.loads(pickle.dumps(model)), release / "mixtral-int4")


def test_the_frozen_pickles_name_every_path():
    named = set()

    class Inert(dict):
        """Stands in for every class and function, so that no version of transformers is needed."""

        __init__ = __setstate__ = append = lambda self, *args, **kwargs: None
        __hash__ = object.__hash__

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("gemcut."):
                named.add(f"{module}.{name}".removeprefix("gemcut."))
            return Inert

    for file in (Path(__file__).parent / "0.2.0").glob("*.pickle"):
        Recorder(io.BytesIO(file.read_bytes())).load()
    assert named == PICKLED_NAMES - {"models.swap._refuse_save_pretrained"}  # which only 0.1 wrote


def test_old_paths_resolve_in_a_new_process():
    """Unpickling imports the old module before anything else of gemcut's."""
    paths = PICKLED_NAMES | {
        f"models.{module}.{name}" for module in moved.MOVED for name in moved.MOVED[module]
    }
    program = (
        "import pickle, sys\n"
        "for path in sys.argv[1:]:\n"
        "    module, _, name = path.rpartition('.')\n"
        "    assert callable(pickle.loads(f'cgemcut.{module}\\n{name}\\n.'.encode())), path"
    )
    subprocess.run([sys.executable, "-c", program, *sorted(paths, reverse=True)], check=True)


def test_an_old_module_has_only_the_names_that_moved():
    import gemcut.models.swap as old

    with pytest.raises(AttributeError, match=r"gemcut\.models\.swap.*Recipe"):
        old.Recipe  # noqa: B018
    present = {
        path.stem
        for path in Path(moved.__file__).parent.iterdir()
        if path.suffix or (path / "__init__.py").exists()
    }
    assert not present & moved.MOVED.keys(), "an old path would hide a present module"


@every_release
def test_every_call_that_was_valid_still_is(release):
    import gemcut.backend.jax

    for name, parameters in interface(release)["names"].items():
        thing = attrgetter(name)(gemcut)
        if parameters is None:
            continue
        signature, old = inspect.signature(thing), [parameter.split() for parameter in parameters]
        by_place = [word.rstrip("=") for kind, word in old if kind.startswith("POSITIONAL")]
        by_name = [word for kind, word in old if "KEYWORD" in kind and "VAR" not in kind]
        only_by_place = [word for kind, word in old if kind == "POSITIONAL_ONLY"]
        assert list(signature.parameters)[: len(by_place)] == by_place, name
        signature.bind_partial(*by_place)
        signature.bind(*only_by_place, **{word.rstrip("="): None for word in by_name})
        signature.bind(*only_by_place, **{word: None for word in by_name if not word.endswith("=")})


@every_release
def test_every_command_keeps_its_options(release):
    for words, options in interface(release)["commands"].items():
        command = typer.main.get_command(app)
        for word in words.split():
            command = command.commands[word]
        assert set(options) <= {name for one in command.params for name in one.opts + one.secondary_opts}, (
            words
        )
