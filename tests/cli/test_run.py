"""`gemcut run`: the program is patched, and otherwise runs as it would have."""

import os
import subprocess
import sys

import pytest
import tiny

from gemcut.cli import main


def run(*command, **options):
    command = [sys.executable, "-m", "gemcut", "run", *map(str, command)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_a_program_and_its_children_open_checkpoints_through_gemcut():
    child = (
        "import sys; from transformers import AutoModelForCausalLM as Auto;"
        "print(Auto.from_pretrained(sys.argv[1]).model.layers[0].mlp.up_proj.format)"
    )
    parent = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', *sys.argv[1:]]))"
    result = run("python", "-c", parent, child, tiny.SAMPLES / tiny.GPTQ)
    assert (result.returncode, result.stdout) == (0, "int4\n"), result.stderr


def test_the_program_keeps_its_arguments_input_status_and_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'own'")
    (tmp_path / "script.py").write_text(
        "import sitecustomize, sys\n"
        "print(sys.argv[1:], input(), sitecustomize.MARK, {'gemcut', 'torch'} & set(sys.modules))\n"
        "sys.exit(7)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    result = run(
        "python",
        "-Wignore::ImportWarning",
        tmp_path / "script.py",
        "--help",
        "-I",
        input="in\n",
        env=environment,
    )
    assert (result.returncode, result.stdout) == (7, "['--help', '-I'] in own set()\n"), result.stderr


def test_a_python_without_gemcut_warns(tmp_path):
    (tmp_path / "transformers").mkdir()
    for name in ("__init__", "modeling_utils"):
        (tmp_path / f"transformers/{name}.py").touch()
    result = run(
        "python",
        "-c",
        "import sys; sys.modules['gemcut'] = None; import transformers.modeling_utils",
        cwd=tmp_path,
    )
    assert result.returncode == 0 and "`gemcut run` has no effect" in result.stderr


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["no-such-program"], "check its name"),
        (["train.py"], "gemcut run python train.py"),
        (["python", "-X", "utf8", "-uI", "train.py"], "-I would keep gemcut out"),
    ],
)
def test_a_mistake_gives_one_line(capsys, monkeypatch, command, words):
    monkeypatch.delattr(os, "execve")  # which would replace the test's own process
    with pytest.raises(SystemExit):
        main(["run", *command])
    err = capsys.readouterr().err
    assert err.startswith("error: ") and err.count("\n") == 1 and words in err
