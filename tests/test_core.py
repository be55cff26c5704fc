"""Finding, checking and building the core."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from reference import KINDS

from gemcut import build, formats
from gemcut.backend.torch.native import weight_struct
from gemcut.core import abi, compiler, locate, nvcc
from gemcut.core.manifest import LIBRARY, Machine, Manifest
from gemcut.core.targets import Targets
from gemcut.errors import CoreError

HOPPER = Machine(13, ((9, 0),), (13, 0))

# Writes its output file, and a line to a log for each link.
FAKE_NVCC = """#!/bin/sh
[ "$1" = --version ] && echo "Cuda compilation tools, release {version}, V{version}.1" && exit
[ -e "$0.fails" ] && echo "decode.cu(7): error: planted" && exit 1
for last; do :; done
echo "$@" > "$last"
[ "$1" = -shared ] && echo link >> "$0.log"
exit 0
"""


def fake_toolkit(folder, version="13.0"):
    path = folder / "bin" / "nvcc"
    path.parent.mkdir(parents=True)
    path.write_text(FAKE_NVCC.format(version=version))
    path.chmod(0o755)
    return path


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """A bare machine with only a fake nvcc, and sources that a test may edit."""
    for name in ("GEMCUT_CORE", "TORCH_CUDA_ARCH_LIST", "CUDA_PATH", "GEMCUT_JIT_ALLOW_OLD_CUDA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(nvcc, "find_spec", lambda name: None)
    monkeypatch.setattr(locate, "SHIPPED", tmp_path / "shipped")
    monkeypatch.setattr(compiler, "SOURCES", shutil.copytree(compiler.SOURCES, tmp_path / "kernels"))
    return fake_toolkit(tmp_path / "cuda")


def builds(toolkit):
    log = toolkit.with_suffix(".log")
    return len(log.read_text().split()) if log.exists() else 0


def test_import_is_light():
    code = "import sys, gemcut; print(*{'torch', 'transformers', 'jax', 'gemcut.core'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""


def test_target_lists():
    assert Targets.parse("9.0; 7.5,8.0+PTX 12.0f") == Targets(("75", "80", "90a", "120f"), ("80",))
    for text in ("", "sm_90", "9", "9.0b"):
        with pytest.raises(CoreError, match="not a list of GPU architectures"):
            Targets.parse(text)


@pytest.mark.parametrize(
    ("archs", "machine", "complaint"),
    [
        ("8.0", replace(HOPPER, gpus=((8, 6),)), None),
        ("8.6", replace(HOPPER, gpus=((8, 0),)), "the GPU is sm_80, but the core has sm_86"),
        ("8.0", HOPPER, "the GPU is sm_90"),
        ("8.0+PTX", HOPPER, None),
        ("8.0+PTX", replace(HOPPER, driver=(12, 8)), "driver is too old"),
        ("10.0a", replace(HOPPER, gpus=((10, 3),)), "the GPU is sm_103"),
        ("10.0f", replace(HOPPER, gpus=((10, 3),)), None),
        ("10.0f", replace(HOPPER, gpus=((12, 0),)), "the GPU is sm_120"),
        ("9.0", replace(HOPPER, gpus=((8, 0), (9, 0))), "the GPU is sm_80"),
        ("7.5", replace(HOPPER, gpus=()), None),
        ("9.0", replace(HOPPER, major=12), "built with CUDA 13, and CUDA 12 is needed"),
    ],
)
def test_fit(archs, machine, complaint):
    manifest = Manifest(abi.ABI, (13, 0), Targets.parse(archs), "", ())
    assert complaint in manifest.misfit(machine) if complaint else manifest.misfit(machine) is None
    assert "ABI 0" in replace(manifest, abi=0).misfit(machine)


def test_a_build_is_reused_until_something_that_went_into_it_changes(toolkit, monkeypatch, capsys):
    library = locate.locate(HOPPER)
    assert "sm_90a" in library.read_text() and str(library.parent) in capsys.readouterr().err
    assert locate.locate(HOPPER) == library and builds(toolkit) == 1
    for count, change in enumerate(
        [
            lambda: (compiler.SOURCES / "formats" / "int4.cuh").write_text("// edited"),
            lambda: library.write_text("damaged"),
            lambda: library.with_name("sources.sha256").write_bytes(b"\xff"),
            lambda: library.with_name("core.json").write_text("[]"),
            lambda: monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0"),
        ],
        2,
    ):
        change()
        locate.locate(HOPPER), locate.locate(HOPPER)
        assert builds(toolkit) == count


def test_a_machine_without_a_gpu_builds_for_one_without_nvcc(toolkit, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0")
    library = locate.locate(replace(HOPPER, gpus=()))
    toolkit.unlink()
    assert locate.locate(HOPPER) == library
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    assert locate.locate(HOPPER) == library
    with pytest.raises(CoreError, match=r"needs CUDA 13 nvcc.*`nvcc` extra"):
        locate.locate(replace(HOPPER, gpus=((7, 5),)))


def test_builders_take_turns(toolkit):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(locate.locate, [HOPPER] * 4))) == 1
    assert builds(toolkit) == 1


def test_a_failed_build_shows_why_and_leaves_nothing(toolkit):
    toolkit.with_suffix(".fails").touch()
    with pytest.raises(CoreError, match="error: planted"):
        locate.locate(HOPPER)
    assert {path.name for path in locate.cache_folder().iterdir()} <= {"build.lock"}


def test_a_cache_that_cannot_be_written_is_harmless(toolkit, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert locate.locate(HOPPER).is_file()


def test_a_prebuilt_core_comes_first_if_it_fits(toolkit, tmp_path, monkeypatch, capsys):
    assert build._main(["--core", "--archs", "9.0"]) == 0
    shipped = tmp_path / "shipped" / "cu13" / LIBRARY
    manifest = json.loads(shipped.with_name("core.json").read_text())
    assert (manifest["cuda"], manifest["archs"], manifest["sha256"]) == (
        "13.0",
        ["90a"],
        compiler.file_hash(shipped),
    )
    assert locate.locate(HOPPER) == shipped
    assert locate.locate(replace(HOPPER, gpus=((8, 0),))) != shipped
    assert "does not fit: the GPU is sm_80" in capsys.readouterr().err
    (compiler.SOURCES / "gather.cu").write_text("// edited")
    assert locate.locate(HOPPER) != shipped

    monkeypatch.setenv("GEMCUT_CORE", str(shipped))
    shipped.with_name("core.json").write_text("{")
    assert locate.locate(HOPPER) != shipped and "unreadable" in capsys.readouterr().err
    shipped.with_name("core.json").unlink()
    assert locate.locate(HOPPER) == shipped
    with pytest.raises(CoreError, match="does not load as a gemcut core"):
        abi.Core(shipped)


def test_nvcc_of_another_major_is_passed_over(toolkit, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_PATH", str(fake_toolkit(tmp_path / "old", "12.9").parents[1]))
    assert nvcc.find_nvcc(12).version == (12, 9) and nvcc.find_nvcc(13).path == toolkit
    with pytest.raises(CoreError, match="is CUDA 13"):
        nvcc.find_nvcc(11)


def test_what_an_nvcc_cannot_build_is_refused_beforehand(toolkit, monkeypatch):
    for version, archs, needed in [
        ((12, 3), "8.0", "12.4"),
        ((12, 6), "10.0", "12.8"),
        ((13, 0), "7.0", "nvcc 12"),
    ]:
        with pytest.raises(CoreError, match=needed):
            nvcc.Nvcc(toolkit, version).check(Targets.parse(archs))
    monkeypatch.setenv("GEMCUT_JIT_ALLOW_OLD_CUDA", " Yes ")
    nvcc.Nvcc(toolkit, (12, 3)).check(Targets.parse("8.0"))


def test_exit_statuses(toolkit, monkeypatch, capsys):
    monkeypatch.setattr(locate, "this_machine", lambda: replace(HOPPER, gpus=()))
    for arguments, status, message in [
        ([], 1, "--no-gpu-required"),
        (["--no-gpu-required"], 2, "TORCH_CUDA_ARCH_LIST"),
        (["--core", "--archs", ""], 1, "not a list"),
        (["--core", "--cuda-home", "nowhere"], 1, "in nowhere"),
    ]:
        assert build._main(arguments) == status and message in capsys.readouterr().err


@pytest.fixture(scope="module")
def core():
    try:
        nvcc.find_nvcc(locate.this_machine().major)
    except CoreError as error:
        pytest.skip(str(error))
    environment = {"TORCH_CUDA_ARCH_LIST": "" if locate.this_machine().gpus else "9.0"} | dict(os.environ)
    command = [sys.executable, "-m", "gemcut.build", "--no-gpu-required"]
    return abi.Core(
        subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    )


def test_the_real_core_links_no_framework(core):
    needed = subprocess.run(["ldd", core.path], capture_output=True, text=True, check=True).stdout
    assert "libc.so" in needed and not any(
        name in needed for name in ("libtorch", "libc10", "libpython", "libcu")
    )


@pytest.mark.parametrize(
    ("multiprocessors", "shared_bytes", "architecture"),
    [
        (132, 232448, 90),
        (114, 232448, 90),
        (7, 232448, 90),
        (108, 166912, 80),
        (58, 101376, 89),
        (170, 101376, 120),
    ],
)
def test_every_problem_has_a_schedule_that_fits_the_gpu(core, multiprocessors, shared_bytes, architecture):
    weights = [weight_struct(formats.pack(make(16, 1024))) for make in KINDS.values()]
    shapes = [(1, 64), (576, 576), (4096, 14336), (8448, 4096), (8464, 4096), (152064, 3584)]
    for weight, (n, k), rows, residual in itertools.product(weights, shapes, range(1, 17), (0, 1)):
        weight.n, weight.k = n, k
        call, schedule = (
            abi.Matmul(weight=weight, m=rows, fusion=abi.Fusion(residual=residual)),
            abi.Schedule(),
        )
        assert core.decode_schedule(call, multiprocessors, shared_bytes, architecture, schedule) == 0
        assert schedule.split == 1 or architecture >= 90
