"""The cache of builds, under crowds, damage and sudden death."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from toolchain import HOPPER, Toolkit, stub_core
from toolchain import toolkit as toolkit

import gemcut
from gemcut.core import cache, locate, nvidia, sources


@pytest.fixture
def start_builder(toolkit, monkeypatch):
    """Starts `python -m gemcut.build` in a process group of its own."""
    stub_core(toolkit.file(".library"))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GEMCUT_CORE", "none")  # keeps a shipped core out of it
    started = []

    def start():
        command = [sys.executable, "-m", "gemcut.build", "--no-gpu-required"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, text=True, start_new_session=True, **pipes))
        return started[-1]

    yield start
    for builder in started:
        if builder.poll() is None:
            os.killpg(builder.pid, signal.SIGKILL)
        builder.communicate()


def test_where_the_cache_is(monkeypatch):
    python = f"py{sys.version_info.major}{sys.version_info.minor}"
    monkeypatch.setattr(cache, "torch_cuda_version", lambda: "12.8")
    monkeypatch.delenv("TORCH_EXTENSIONS_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    for name, value, root in [
        ("HOME", "/home/a", f"/home/a/.cache/torch_extensions/{python}_cu128"),
        ("XDG_CACHE_HOME", "/caches", f"/caches/torch_extensions/{python}_cu128"),
        ("TORCH_EXTENSIONS_DIR", "~/built", "/home/a/built"),
    ]:
        monkeypatch.setenv(name, value)
        assert str(locate.cache_folder()) == f"{root}/gemcut_C/core"


def test_eight_processes_on_an_empty_cache_build_once(toolkit, start_builder):
    builders = [start_builder() for _ in range(8)]
    assert {builder.communicate()[0] for builder in builders} == {
        f"{locate.cache_folder()}/{locate.LIBRARY}\n"
    }
    assert toolkit.links() == 1


@pytest.mark.gpu
def test_eight_first_calls_on_an_empty_cache_all_match(tmp_path):
    """The fake nvcc hands over the real core, so that this takes seconds."""
    core = gemcut.precompile()
    toolkit = Toolkit(tmp_path / "cuda", f"{nvidia.wanted_major()}.9")
    shutil.copy(core, toolkit.file(".library"))
    code = """
import warnings, torch, gemcut
warnings.simplefilter("error", gemcut.SlowPathWarning)
layer = gemcut.Linear.from_float(torch.randn(512, 512, device="cuda"), "fp8")
x = torch.randn(16, 512, device="cuda", dtype=torch.float16)
expected = x.double() @ layer.dequantize().double().T
assert (layer(x) - expected).norm() < 1e-3 * expected.norm()
"""
    changes = {"CUDA_HOME": str(toolkit.home), "TORCH_EXTENSIONS_DIR": str(tmp_path), "GEMCUT_CORE": "none"}
    callers = [subprocess.Popen([sys.executable, "-c", code], env=os.environ | changes) for _ in range(8)]
    assert [caller.wait() for caller in callers] == [0] * 8 and toolkit.links() == 1


def test_threads_take_turns_too(toolkit):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(locate.locate, [HOPPER] * 4))) == 1
    assert toolkit.links() == 1


@pytest.mark.parametrize("halfway_through", ["launch.cu", "libgemcut_core.so"])
def test_a_builder_killed_halfway_holds_up_nobody(toolkit, start_builder, halfway_through):
    toolkit.file(".stalls").write_text(halfway_through)
    victim, deadline = start_builder(), time.monotonic() + 60
    while not toolkit.file(".stalled").exists():
        assert victim.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
    toolkit.file(".stalls").unlink()
    heir = start_builder()
    assert "waiting for another process" in heir.stderr.readline()
    assert not (locate.cache_folder() / locate.LIBRARY).exists()
    toolkit.compiled()

    os.kill(victim.pid, signal.SIGKILL)  # its compiler lives on
    try:
        assert heir.wait(30) == 0  # so the core loads
    finally:
        os.killpg(victim.pid, signal.SIGKILL)
    assert not list(locate.cache_folder().glob(".building-*"))
    assert ("launch.cu" in toolkit.compiled()) == (halfway_through == "launch.cu")


def test_only_what_an_edit_touches_is_compiled_again(toolkit, monkeypatch):
    (sources.KERNELS / "a.cu").write_text('#include "formats/b.cuh"')
    (sources.KERNELS / "formats" / "b.cuh").write_text('  # include "../c.h"')
    locate.locate(HOPPER)
    everything = toolkit.compiled().keys()
    (sources.KERNELS / "c.h").write_text('#include "formats/b.cuh"')
    locate.locate(HOPPER)
    assert toolkit.compiled().keys() == {"a.cu"}

    objects = sorted((cache.root() / "objects").iterdir())
    for change in (
        lambda: [path.write_bytes(path.read_bytes()[1:]) for path in objects],
        lambda: monkeypatch.setenv("NVCC_APPEND_FLAGS", "-lineinfo"),
        lambda: toolkit.nvcc.write_text(toolkit.nvcc.read_text().replace("VERSION 13.0", "VERSION 13.0.2")),
    ):
        shutil.rmtree(locate.cache_folder())
        change()
        locate.locate(HOPPER)
        assert toolkit.compiled().keys() == everything


def test_the_objects_used_longest_ago_make_room(toolkit, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "OBJECT_BYTES", 2500)
    built = tmp_path / "built.o"
    for age, key in enumerate("abc"):
        built.write_bytes(bytes(1000))
        cache.keep_object(key, built)
        os.utime(cache.root() / "objects" / f"{key}.o", (age, age))
        assert cache.fetch_object("a", built)
    assert [cache.fetch_object(key, built) for key in "abc"] == [True, False, True]


@pytest.mark.parametrize(
    "blocked", ["", "core/build.lock", "core/libgemcut_core.so", "core/core.json", "objects"]
)
def test_a_cache_that_cannot_be_written_is_harmless(toolkit, blocked):
    """Permissions do not stop root, so each place holds the wrong kind of thing instead."""
    path = cache.root() / blocked
    path.parent.mkdir(parents=True, exist_ok=True)
    path.mkdir() if "/" in blocked else path.touch()
    assert "-shared" in locate.locate(HOPPER).read_text()


def test_using_a_cached_core_writes_nothing(toolkit):
    def state():
        return {path: path.stat().st_mtime_ns for path in cache.root().rglob("*")}

    library = locate.locate(HOPPER)
    library.with_name("build.lock").unlink(missing_ok=True)
    before = state()
    assert locate.locate(HOPPER) == library and state() == before
