"""Made-up CUDA majors keep these libraries apart from the real ones, and the cases from each other."""

import subprocess
import sys

import pytest

from gemcut.core import nvidia
from gemcut.errors import CoreError


@pytest.fixture
def places(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site")])
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    return tmp_path / "site" / "nvidia", tmp_path / "toolkit" / "lib64"


def make(folder, name, major, number, *links):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / nvidia.soname(name, major)
    command = ["gcc", "-shared", f"-Wl,-soname,{path.name},--no-as-needed", *links, "-xc", "-", "-o", path]
    subprocess.run(command, input=f"int which() {{ return {number}; }}".encode(), check=True)
    return path


def test_pip_comes_before_the_toolkit_and_a_loaded_copy_before_both(places):
    pip, toolkit = places
    paths = [make(pip / "cu71" / "lib", "cudart", 71, 1), make(toolkit, "cudart", 71, 2)]
    assert nvidia.find_library("cudart", 71) == paths
    assert nvidia.open_library("cudart", 71).which() == 1
    paths[0].unlink()
    assert nvidia.open_library("cudart", 71).which() == 1


def test_a_damaged_copy_is_passed_over(places):
    pip, toolkit = places
    make(pip / "cu72" / "lib", "cudart", 72, 1).write_text("damaged")
    make(toolkit, "cudart", 72, 2)
    assert nvidia.open_library("cudart", 72).which() == 2


def test_cublas_finds_its_dependency_in_cuda_12s_pip_layout(places):
    folder = places[0] / "cublas" / "lib"
    make(folder, "cublas", 73, 1, make(folder, "cublasLt", 73, 2))
    assert nvidia.open_library("cublas", 73).which() == 1


def test_another_major_is_never_substituted(places):
    make(places[1], "cudart", 74, 1)
    with pytest.raises(CoreError, match=r"libcudart.so.75 .*gemcut\[cuda75\]"):
        nvidia.open_library("cudart", 75)
