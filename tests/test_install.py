"""What pip makes of the project, and how quickly it starts."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from toolchain import Toolkit, stub_core

import gemcut
from gemcut.backend.torch import shim
from gemcut.core import nvidia, sources
from gemcut.core.manifest import LIBRARY, MANIFEST

ROOT = Path(__file__).parents[1]
PLATFORM = sysconfig.get_platform().replace("-", "_")
PIP = (sys.executable, "-m", "pip")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GEMCUT_")}
    for name in ("PYTHONPATH", "TORCH_CUDA_ARCH_LIST"):
        environment.pop(name, None)
    environment |= {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def output_of(*command, cwd, **variables):
    result = run(*command, cwd=cwd, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(kind, clone, **variables):
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    output_of(sys.executable, "-c", code, cwd=clone, **variables)
    (made,) = (clone / "dist").iterdir()
    return made


@pytest.fixture
def clone(tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    clone = tmp_path / "clone"
    unbuilt = shutil.ignore_patterns("lib", "*.so", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT / "src", clone / "src", ignore=unbuilt)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    return clone


def plant_core(clone):
    folder = clone / "src/gemcut/lib/cu13"
    folder.mkdir(parents=True)
    for name in (LIBRARY, MANIFEST):
        (folder / name).touch()


def test_an_sdist_has_no_core_and_runs_on_the_cpu_without_nvcc(clone, tmp_path):
    plant_core(clone)
    sdist, site = build("sdist", clone), tmp_path / "site"
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if "/lib/" in name]
    bare = {
        "PATH": "",
        "CUDA_HOME": "",
        "CUDA_VISIBLE_DEVICES": "",
        "TORCH_EXTENSIONS_DIR": tmp_path / "cache",
    }
    output_of(*PIP, "install", *OFFLINE, "--target", site, sdist, cwd=tmp_path, **bare)
    assert "Tag: py3-none-any" in next(site.glob("gemcut-*/WHEEL")).read_text()
    for source in (*sources.every_file(), shim.SOURCE):
        assert (site / source.relative_to(sources.KERNELS.parents[1])).is_file()

    pytest.importorskip("uvicorn", reason="the check serves, which needs the `serve` extra")
    said = output_of(sys.executable, ROOT / "tools/check_install.py", cwd=tmp_path, PYTHONPATH=site, **bare)
    assert str(site) in said
    assert not list(tmp_path.glob("cache/*/*"))  # nothing was built


def test_a_wheel_with_a_core_names_its_platform_but_no_python(clone):
    plant_core(clone)
    wheel = build("wheel", clone)
    assert wheel.name.endswith(f"-py3-none-{PLATFORM}.whl")
    assert {f"gemcut/lib/cu13/{LIBRARY}", f"gemcut/lib/cu13/{MANIFEST}"} <= set(
        zipfile.ZipFile(wheel).namelist()
    )


def test_the_ahead_of_time_build_holds_a_core_and_the_shim(clone, tmp_path):
    toolkit = Toolkit(tmp_path / "cuda", f"{nvidia.wanted_major()}.9")
    stub_core(toolkit.file(".library"))
    tools = {"CUDA_HOME": toolkit.home, "CXX": toolkit.nvcc, "TORCH_EXTENSIONS_DIR": tmp_path / "cache"}
    wheel = build("wheel", clone, GEMCUT_BUILD_CUDA="1", TORCH_CUDA_ARCH_LIST="9.0", **tools)
    python = "cp{}{}".format(*sys.version_info)
    assert wheel.name.endswith(f"-{python}-{python}-{PLATFORM}.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert f"gemcut/lib/cu{nvidia.wanted_major()}/{LIBRARY}" in archive.namelist()
        assert shim.is_current(Path(archive.extract(f"gemcut/{shim.FILE}", tmp_path)))


def test_the_ahead_of_time_build_needs_its_targets(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    with pytest.raises(gemcut.GemcutError, match="needs TORCH_CUDA_ARCH_LIST"):
        gemcut.build._build_ahead_of_time(tmp_path)


def test_every_extra_that_a_message_names_exists():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    text = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    named = set(re.findall(r"(?:gemcut|'\.)\[(\w+)\]", text)) | {"cuda12", "cuda13"}
    assert {"nvcc", "cuda"} <= named <= extras.keys()


@pytest.mark.parametrize(
    "code", ["import gemcut", "from gemcut.cli import app; app(['--help'], standalone_mode=False)"]
)
def test_starting_imports_nothing_slow(code):
    slow = {"torch", "transformers", "jax", "numpy", "rich", "gemcut.core"}
    code += f"; import sys; print({slow} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("set()\n")
