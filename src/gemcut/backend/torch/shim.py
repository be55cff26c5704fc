"""Building and loading shim.cpp. Unlike the core, the result is bound to one torch and one Python."""

import sysconfig
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from gemcut.core import cache
from gemcut.core.nvcc import host_compiler, is_switched_on, run_compiler
from gemcut.core.obstacle import Obstacle
from gemcut.errors import CoreError

SOURCE = Path(__file__).with_suffix(".cpp")
FILE = "_C" + sysconfig.get_config_var("EXT_SUFFIX")
PREBUILT = Path(__file__).parents[2] / FILE
FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-s")
REBUILD = "GEMCUT_BUILD_CUDA=1 pip install '.[cuda]' --no-build-isolation"


def is_asked_for() -> bool:
    return is_switched_on("GEMCUT_JIT_FULL")


def cached() -> Path:
    return cache.root() / "shim" / FILE


def is_current(path: Path) -> bool:
    """Whether this is a whole shim, built from this source for this torch."""
    return cache.read_sealed(path, _key()) is not None


def check_tools() -> None:
    host_compiler()
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        raise Obstacle("the compiled shim needs Python's headers", "apt install python3-dev")


def compile_shim(folder: Path) -> Path:
    import torch

    check_tools()
    home = Path(torch.__file__).parent
    includes = home / "include", sysconfig.get_path("include")
    flags = [*FLAGS, *(f"-isystem{include}" for include in includes)]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    libraries = ["c10", "torch_cpu", "torch_python"]
    if torch.version.cuda:
        flags.append("-DGEMCUT_TORCH_HAS_CUDA")
        libraries.append("torch_cuda")
    links = f"-L{home / 'lib'}", *(f"-l{library}" for library in libraries)
    with cache.workshop(folder) as work:
        run_compiler(host_compiler(), work, *flags, SOURCE, *links, "-o", FILE)
        cache.seal(work / FILE, _key())
        return (work / FILE).replace(folder / FILE)


def locate() -> Path | None:
    """The shim to use, built now if it is asked for. None means ctypes."""
    if is_current(PREBUILT):
        return PREBUILT
    if not is_asked_for():
        return None
    if is_current(cached()):
        return cached()

    def build(folder: Path) -> None:
        cache.announce(f"GEMCUT_JIT_FULL is set. Compiling the shim in {folder}, once.")
        compile_shim(folder)

    return cache.build_once(cached().parent, lambda: is_current(cached()), build) / FILE


def load(path: Path) -> ModuleType:
    import torch  # noqa: F401  (it brings the libraries that the shim links)

    spec = spec_from_file_location("gemcut._C", path)
    assert spec and spec.loader
    try:
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise CoreError(f"the compiled shim does not load ({error}); delete {path}") from error
    return module


def _key() -> str:
    import torch

    return repr(
        (SOURCE.read_bytes(), FLAGS, torch.__version__, torch.version.git_version, torch.version.cuda)
    )
