"""`diagnostics`, `gemcut doctor` and the compiled shim."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from toolchain import COMPILER, HOPPER, stub_core
from toolchain import toolkit as toolkit

import gemcut
from gemcut import build, cli
from gemcut.backend.torch import binding, checkup, shim
from gemcut.core import abi, cache, locate, machine, nvidia
from gemcut.core.manifest import LIBRARY
from gemcut.errors import CoreError


@pytest.fixture
def pretend(toolkit, monkeypatch):
    """Makes this a machine with an H100 and a CUDA 13 torch, or another one."""

    def become(other=HOPPER, cuda="13.0"):
        for module in (binding, build, checkup, locate):
            monkeypatch.setattr(module, "this_machine", lambda: other)
        monkeypatch.setattr(checkup, "visible_gpus", lambda: [machine.Gpu("H100", gpu) for gpu in other.gpus])
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cuda and other.gpus))

    monkeypatch.setattr(nvidia, "open_library", lambda name, major: None)
    monkeypatch.setattr(checkup.metadata, "requires", lambda name: ["torch>=2.11", "absent; extra == 'x'"])
    stub_core(toolkit.file(".library"))
    become()
    return become


def doctor(capsys, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        cli.main(["doctor", *arguments])
    return stop.value.code, capsys.readouterr().out


def test_diagnostics_follow_the_machine_and_neither_load_nor_build(toolkit, pretend, monkeypatch):
    assert binding.diagnostics() == {
        "usable": True,
        "reason": "ok",
        "shim": "ctypes",
        "cuda_home": str(toolkit.home),
        "already_compiled": False,
        "prebuilt": False,
        "shipped_core": {
            "path": None,
            "reason": "this copy of gemcut has no prebuilt core",
            "tag": "cu13",
            "available": [],
        },
    }
    assert gemcut.is_torch_binding_available() and toolkit.calls() == [] and not cache.root().exists()

    build._main(["--core", "--archs", "9.0"])
    shutil.copytree(nvidia.SHIPPED / "cu13", nvidia.SHIPPED / "cu12")
    toolkit.nvcc.unlink()
    report, path = binding.diagnostics(), str(nvidia.SHIPPED / "cu13" / LIBRARY)
    assert report["usable"] and report["already_compiled"] and report["cuda_home"] is None
    assert report["shipped_core"] == {
        "path": path,
        "reason": "ok",
        "tag": "cu13",
        "available": ["cu12", "cu13"],
    }
    assert locate.outcome() is None

    for other, cuda, reason in [
        (replace(HOPPER, gpus=((8, 0),)), "13.0", "the GPU is sm_80, but the core has sm_90a"),
        (replace(HOPPER, major=12), "12.8", "built with CUDA 13, and CUDA 12 is needed"),
        (replace(HOPPER, driver=(12, 4)), "13.0", "driver 580"),
        (replace(HOPPER, gpus=(), driver=None), "13.0", "no NVIDIA driver"),
        (HOPPER, None, "built without CUDA"),
    ]:
        pretend(other, cuda)
        assert not gemcut.is_torch_binding_available() and reason in binding.diagnostics()["reason"]


def test_diagnostics_say_why_a_named_core_is_passed_over(pretend, monkeypatch):
    monkeypatch.setenv("GEMCUT_CORE", "nowhere")
    report = binding.diagnostics()
    assert report["usable"] and "GEMCUT_CORE=nowhere is not a file" in report["shipped_core"]["reason"]


def test_diagnostics_remember_a_failed_build(toolkit, pretend):
    toolkit.file(".fails").touch()
    with pytest.raises(CoreError):
        locate.load_core()
    assert "planted" in binding.diagnostics()["reason"]


def test_diagnostics_and_doctor_need_no_torch():
    code = "import sys; sys.modules['torch'] = None; from gemcut.cli import main; main(['doctor', '--json'])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    report = json.loads(result.stdout)
    assert result.returncode == 1 and "PyTorch does not import" in report["binding"]["reason"]


@pytest.mark.parametrize(
    ("value", "kind"), [(" ON ", "pybind"), ("True", "pybind"), ("0", "ctypes"), ("2", "ctypes")]
)
def test_the_switch_for_the_shim(pretend, monkeypatch, value, kind):
    monkeypatch.setenv("GEMCUT_JIT_FULL", value)
    assert binding.diagnostics()["shim"] == kind and not cache.root().exists()


def test_doctor_is_content_with_a_cpu(pretend, capsys):
    pretend(replace(HOPPER, gpus=(), driver=None), None)
    status, text = doctor(capsys)
    assert status == 0 and "no NVIDIA driver" in text and text.endswith("gemcut runs on the CPU.\n")


def test_doctor_builds_nothing_and_then_names_the_core(toolkit, pretend, capsys):
    status, text = doctor(capsys)
    assert status == 0 and "$ python -m gemcut.build\n" in text and toolkit.calls() == []
    path = gemcut.precompile()
    assert f"{path} (cached)" in doctor(capsys)[1]
    report = json.loads(doctor(capsys, "--json")[1])
    assert (
        report["ok"]
        and report["problems"] == []
        and report["gpus"] == [{"name": "H100", "capability": "9.0"}]
    )
    assert (report["core"]["archs"], report["core"]["runs"]) == (["90a"], ["sm_90"])


def fail_to_open(name, major):
    raise CoreError("missing")


FAULTS = {
    "pip install 'gemcut[nvcc]'": lambda toolkit, patch: toolkit.nvcc.unlink(),
    "apt install g++": lambda toolkit, patch: patch.delenv("CXX"),
    "unset GEMCUT_CORE": lambda toolkit, patch: patch.setenv("GEMCUT_CORE", "nowhere"),
    "unset TORCH_CUDA_ARCH_LIST": lambda toolkit, patch: patch.setenv("TORCH_CUDA_ARCH_LIST", "8.0"),
    "pip install --force-reinstall torch": lambda toolkit, patch: patch.setattr(torch.version, "cuda", None),
    "pip install 'gemcut[cuda13]'": lambda toolkit, patch: patch.setattr(
        nvidia, "open_library", fail_to_open
    ),
    "pip install 'torch>=99'": lambda toolkit, patch: patch.setattr(
        checkup.metadata, "requires", lambda name: ["torch>=99"]
    ),
}


@pytest.mark.parametrize("command", FAULTS)
def test_doctor_gives_the_command_that_mends_it(toolkit, pretend, monkeypatch, capsys, command):
    FAULTS[command](toolkit, monkeypatch)
    status, text = doctor(capsys, "--json")
    assert status == 1 and [problem["command"] for problem in json.loads(text)["problems"]] == [command]
    assert f"    $ {command}\n" in doctor(capsys)[1]


def test_doctor_finds_a_core_that_does_not_load(pretend, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GEMCUT_CORE", str(stub_core(tmp_path / LIBRARY, abi.ABI + 1)))
    status, text = doctor(capsys)
    assert status == 1 and text.count(f"has ABI {abi.ABI + 1}") == 1 and "$ unset GEMCUT_CORE" in text


@pytest.fixture(scope="module")
def compiled_shim(tmp_path_factory):
    """The real one, built just in time. It stays in the usual cache, since it takes half a minute."""
    if not COMPILER:
        pytest.skip("needs g++")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEMCUT_JIT_FULL", "1")
        return shim.locate()


def test_which_shim_is_taken(compiled_shim, toolkit, monkeypatch):
    cached = shim.cached()
    cached.parent.mkdir(parents=True)
    shutil.copy(compiled_shim, cached)
    assert shim.locate() is None
    monkeypatch.setenv("GEMCUT_JIT_FULL", "1")
    assert shim.locate() == cached

    shutil.copy(compiled_shim, shim.PREBUILT)
    assert shim.locate() == shim.PREBUILT
    monkeypatch.delenv("GEMCUT_JIT_FULL")
    report = binding.diagnostics()
    assert shim.locate() == shim.PREBUILT and report["prebuilt"] and report["shim"] == "pybind"

    monkeypatch.setattr(torch, "__version__", "2.99.0")
    with pytest.warns(gemcut.SlowPathWarning, match="built for another torch"):
        assert binding.load_shim() is None
    monkeypatch.setenv("GEMCUT_JIT_FULL", "1")
    monkeypatch.setenv("CXX", "/bin/false")
    with pytest.raises(CoreError, match="false failed"):
        shim.locate()


@pytest.mark.skipif(bool(torch.version.cuda), reason="with a CUDA torch the shim takes GPU tensors")
def test_the_shim_calls_what_ctypes_calls(compiled_shim, toolkit, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMCUT_CORE", str(stub_core(tmp_path / LIBRARY)))
    shutil.copy(compiled_shim, shim.PREBUILT)
    x, call = torch.randn(3, 16).half()[:2], abi.Matmul(m=32)
    for core in (locate.load_core(), binding.bound_core()):
        y = torch.zeros_like(x)
        assert core.decode(call.address, x.data_ptr(), y.data_ptr(), None) == 0 and torch.equal(x, y)
    assert type(binding.bound_core().decode) is not type(locate.load_core().decode)

    shortcut = binding.compiled_shortcut("decode", abi.Matmul(m=32), (4, 8))  # it keeps its call alive
    assert abi.Matmul(m=-1) and torch.equal(shortcut(x), x.view(4, 8))
    assert shortcut(x.T) is None and shortcut(x.view(-1)[1:]) is None
    with pytest.raises(CoreError, match="the decode kernel failed: planted"):
        binding.compiled_shortcut("decode", abi.Matmul(m=-1), (4, 8))(x)


@pytest.mark.gpu
def test_the_shim_gives_the_same_bits_as_ctypes(compiled_shim, monkeypatch):
    def results():
        binding.load_shim.cache_clear(), binding.bound_core.cache_clear()
        torch.manual_seed(0)
        outputs, side = [], torch.cuda.Stream()
        with torch.cuda.stream(side), torch.no_grad():
            for format in ("int4", "fp8", "nvfp4"):
                weight = torch.randn(256, 512, device="cuda", dtype=torch.bfloat16)
                layer = gemcut.Linear.from_float(weight, format, bias=weight[:, 0].clone())
                for rows in (1, 1, 1, 16, 16, 40, 40, 300, 300):  # a repeat takes the shortcut
                    torch.cuda._sleep(1_000_000)  # a launch on another stream would come too early
                    outputs.append(layer(torch.randn(rows, 512, device="cuda", dtype=torch.bfloat16)))
        side.synchronize()
        return outputs

    with monkeypatch.context() as patch:
        patch.setattr(shim, "locate", lambda: compiled_shim)
        through_shim = results()
        assert binding.load_shim.cache_info().hits > 0
    monkeypatch.setattr(shim, "locate", lambda: None)
    assert all(map(torch.equal, through_shim, results()))


@pytest.mark.gpu
def test_doctor_on_a_real_gpu():
    result = subprocess.run(
        [sys.executable, "-m", "gemcut", "doctor", "--json"], capture_output=True, text=True
    )
    report = json.loads(result.stdout)
    assert report["binding"]["usable"] and report["cuda"] == int(torch.version.cuda.split(".")[0]), report
    assert report["gpus"][0] == {
        "name": torch.cuda.get_device_name(0),
        "capability": "{}.{}".format(*torch.cuda.get_device_capability(0)),
    }


@pytest.mark.gpu
def test_a_gpu_that_no_core_serves_falls_back_and_says_so(tmp_path):
    """The core claims to be for Maxwell alone, and nothing can be built."""
    named = tmp_path / LIBRARY
    shutil.copy(gemcut.precompile(), named)
    manifest = {"abi": abi.ABI, "cuda": torch.version.cuda, "archs": ["50"], "sha256": "", "flags": []}
    named.with_name("core.json").write_text(json.dumps(manifest))
    code = """
import torch, gemcut
from gemcut.core import nvcc
nvcc._candidates = lambda major: ()
layer = gemcut.Linear.from_float(torch.randn(128, 128, device="cuda"), "nvfp4")
x = torch.randn(1, 128, device="cuda", dtype=torch.float16)
torch.testing.assert_close(layer(x).float(), x.float() @ layer.dequantize().T, rtol=2e-3, atol=2e-2)
"""
    environment = os.environ | {"GEMCUT_CORE": str(named), "TORCH_EXTENSIONS_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "but the core has sm_50" in result.stderr, result.stderr
