"""A machine of make-believe for the tests of core/: an nvcc, a driver, and cores that load."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from gemcut.backend.torch import binding, shim
from gemcut.core import abi, locate, nvcc, nvidia, parts, sources
from gemcut.core.machine import Machine

HOPPER = Machine(13, ((9, 0),), (13, 0))
COMPILER = shutil.which("g++")

# Logs each call. A link copies nvcc.library if there is one; any other output is the arguments.
# nvcc.fails, nvcc.stalls and nvcc.slows each name a source that it does that to.
NVCC = """#!/bin/sh
PATH=/usr/bin:/bin
[ "$1" = --version ] && echo "Cuda compilation tools, release {version}, V{version}.1" && exit
[ "$1" = -E ] && echo "#define VERSION {version}" && exit
for last; do :; done
names() {{ [ -e "$0.$1" ] && case "$last" in *"$(cat "$0.$1")"*) ;; *) false ;; esac; }}
names fails && echo "$last(7): error: planted" && exit 1
echo "$@" > "$last"
names slows && echo "ptxas info    : (C7510) Potential Performance Loss: planted"
names stalls && touch "$0.stalled" && exec sleep 60
[ "$1" = -shared ] && [ -e "$0.library" ] && cp "$0.library" "$last"
echo "$@" >> "$0.log"
"""

DRIVER = """
#include <cstring>
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { *version = 13010; return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = 10 + index; return 0; }
int cuDeviceGetName(char* name, int, int device) { strcpy(name, device == 10 ? "H100" : "A10"); return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? (device == 10 ? 9 : 8) : attribute == 76 ? (device == 10 ? 0 : 6) : -1;
  return 0;
}
}
"""

# Its decode copies the call's m 16-bit numbers, or fails if m is negative.
CORE = """
#include <cstring>
#include <cstdint>
extern "C" {{
int gemcut_abi() {{ return {abi}; }}
const char* gemcut_status_text(int) {{ return "planted"; }}
int gemcut_code_architecture(int, int* found) {{ *found = 90; return 0; }}
int gemcut_decode(const char* call, const void* x, void* y, void*) {{
  const int64_t m = *reinterpret_cast<const int64_t*>(call + {m_offset});
  if (m > 0) memcpy(y, x, 2 * m);
  return m < 0;
}}
{others}
}}
"""


def shared_library(source, path):
    if not COMPILER:
        pytest.skip("needs g++")
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [COMPILER, "-shared", "-fPIC", "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=source.encode(), env={"PATH": os.defpath}, check=True)
    return path


def stub_core(path, version=abi.ABI):
    names = sorted(abi._ARGUMENTS.keys() - {"decode", "code_architecture"})
    others = "\n".join(f"int gemcut_{name}() {{ return -1; }}" for name in names)
    return shared_library(CORE.format(abi=version, m_offset=abi.Matmul.m.offset, others=others), path)


class Toolkit:
    def __init__(self, home, version="13.0"):
        self.home, self.nvcc = home, home / "bin" / "nvcc"
        self.nvcc.parent.mkdir(parents=True)
        self.nvcc.write_text(NVCC.format(version=version))
        self.nvcc.chmod(0o755)

    def file(self, suffix):
        return self.nvcc.with_suffix(suffix)

    def calls(self):
        log = self.file(".log")
        return [line.split() for line in log.read_text().splitlines()] if log.exists() else []

    def links(self):
        return sum(call[0] == "-shared" for call in self.calls())

    def compiled(self):
        """The flags of each source compiled since this was last asked."""
        calls = {Path(call[-3]).name: call for call in self.calls() if "-c" in call}
        self.file(".log").unlink(missing_ok=True)
        return calls


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """A bare machine with only a fake nvcc, no core loaded, and sources that a test may edit."""
    for name in list(os.environ):
        if name.startswith(("GEMCUT_", "NVCC_", "CUDA_PATH", "TORCH_CUDA_ARCH_LIST")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CXX", "/bin/true")
    monkeypatch.setattr(nvcc, "find_spec", lambda name: None)
    monkeypatch.setattr(parts.Part, "headers", lambda part: None)
    monkeypatch.setattr(nvidia, "SHIPPED", tmp_path / "shipped")
    monkeypatch.setattr(shim, "PREBUILT", tmp_path / shim.FILE)
    monkeypatch.setattr(sources, "KERNELS", shutil.copytree(sources.KERNELS, tmp_path / "kernels"))
    monkeypatch.setattr(locate, "_outcome", None)
    binding.load_shim.cache_clear(), binding.bound_core.cache_clear()
    yield Toolkit(tmp_path / "cuda")
    binding.load_shim.cache_clear(), binding.bound_core.cache_clear()


def install_headers(monkeypatch, **versions):
    def headers(part):
        return (
            parts.Headers(versions[part.name], Path("/include", part.name)) if part.name in versions else None
        )

    monkeypatch.setattr(parts.Part, "headers", headers)
