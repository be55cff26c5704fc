"""Finding, checking and building the core."""

import itertools
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from reference import KINDS
from toolchain import DRIVER, HOPPER, Toolkit, install_headers, shared_library, stub_core
from toolchain import toolkit as toolkit

from gemcut import availability, build, formats
from gemcut.backend.torch.ops.native import weight_struct
from gemcut.core import abi, locate, nvcc, nvidia, parts, sources
from gemcut.core.machine import this_machine
from gemcut.core.manifest import LIBRARY, Manifest, file_hash
from gemcut.core.targets import RELEASE_TARGETS, Targets
from gemcut.errors import CoreError
from gemcut.routing.methods import FOUR_BIT

NO_GPU = replace(HOPPER, gpus=(), driver=None)


def test_target_lists():
    assert Targets.parse("9.0; 7.5,8.0+PTX 12.0f") == Targets(("75", "80", "90a", "120f"), ("80",))
    assert Targets.parse("10.0;12.0+PTX") == Targets(("100f", "120f"), ("120",))
    assert Targets.parse("10.0").for_cuda((12, 8)) == Targets(("100a",))
    assert Targets.parse(RELEASE_TARGETS[12]) == Targets(("70", "75", "80", "89", "90a"), ("80",))
    assert Targets.parse(RELEASE_TARGETS[13]) == Targets(("75", "80", "89", "90a", "100f", "120f"), ("80",))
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
        ("8.0+PTX", replace(HOPPER, driver=None), None),
        ("9.0+PTX", replace(HOPPER, gpus=((8, 9),)), "the GPU is sm_89"),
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


def test_the_driver_names_the_gpus_without_torch(tmp_path):
    shared_library(DRIVER, tmp_path / "libcuda.so.1")
    code = (
        "import sys; from gemcut.core.machine import *; machine = this_machine();"
        "print(machine.gpus, machine.driver, [gpu.name for gpu in visible_gpus()], 'torch' in sys.modules)"
    )
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output == "((8, 6), (9, 0)) (13, 1) ['H100', 'A10'] False\n"


@pytest.mark.parametrize(
    ("torch_cuda", "tags", "driver", "wanted"),
    [
        ("12.8", ["cu12", "cu13"], (13, 0), 12),
        ("13.0", ["cu12"], (13, 0), 13),
        (None, ["cu12", "cu13"], (13, 0), 13),
        (None, ["cu12", "cu13"], (12, 6), 12),
        (None, [], (12, 6), 12),
        (None, [], None, None),
    ],
)
def test_the_wanted_major(toolkit, monkeypatch, torch_cuda, tags, driver, wanted):
    monkeypatch.setattr(nvidia, "torch_cuda_version", lambda: torch_cuda)
    monkeypatch.setattr(nvidia, "driver_version", lambda: driver)
    for tag in tags:
        (nvidia.SHIPPED / tag).mkdir(parents=True)
    assert this_machine().major == wanted


def test_a_build_is_reused_until_something_that_went_into_it_changes(toolkit, monkeypatch, capsys):
    library = locate.locate(HOPPER)
    announced = capsys.readouterr().err
    assert all(word in announced for word in ("sm_90a", str(library.parent)))
    assert locate.locate(HOPPER) == library and toolkit.links() == 1
    for count, change in enumerate(
        [
            lambda: (sources.KERNELS / "formats" / "int4.cuh").write_text("// edited"),
            lambda: (sources.KERNELS / "formats" / "int4.cuh").rename(sources.KERNELS / "int4.cuh"),
            lambda: library.write_text("damaged"),
            lambda: library.with_name("sources.sha256").write_bytes(b"\xff"),
            lambda: library.with_name("sources.sha256").unlink(),
            lambda: library.with_name("core.json").write_text("[]"),
            lambda: monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0"),
        ],
        2,
    ):
        change()
        locate.locate(HOPPER), locate.locate(HOPPER)
        assert toolkit.links() == count


def test_a_machine_without_a_gpu_builds_for_one_without_nvcc(toolkit, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0")
    library = locate.locate(NO_GPU)
    toolkit.nvcc.unlink()
    assert locate.locate(HOPPER) == library
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    assert locate.locate(HOPPER) == library
    with pytest.raises(CoreError, match=r"needs CUDA 13 nvcc.*pip install 'gemcut\[nvcc\]'"):
        locate.locate(replace(HOPPER, gpus=((7, 5),)))


def test_a_machine_without_a_gpu_builds_for_one_that_the_shipped_core_does_not_serve(toolkit, monkeypatch):
    stub_core(toolkit.file(".library"))
    build._main(["--core", "--archs", "9.0"])
    monkeypatch.setattr(build, "this_machine", lambda: NO_GPU)
    for listed, folder in [("", "cu13"), ("9.0", "cu13"), ("8.0", "core")]:
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
        monkeypatch.setattr(locate, "_outcome", None)
        assert build.precompile(require_gpu=False).parent.name == folder


def test_a_list_that_leaves_out_the_gpu_is_refused(toolkit, monkeypatch):
    for listed, complaint in [("8.0", "leaves out this GPU"), ("Hopper", "not a list")]:
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
        with pytest.raises(CoreError, match=f"{complaint}.*unset TORCH_CUDA_ARCH_LIST"):
            locate.locate(HOPPER)


def test_a_driver_that_is_too_old_is_found_before_any_build(toolkit):
    with pytest.raises(CoreError, match=r"supports CUDA 12\.8, and CUDA 13 needs driver 580"):
        locate.locate(replace(HOPPER, driver=(12, 8)))
    assert toolkit.calls() == []


def test_a_failed_build_shows_why_and_leaves_nothing(toolkit):
    toolkit.file(".fails").write_text("gather")
    with pytest.raises(CoreError, match="error: planted"):
        locate.locate(HOPPER)
    assert {path.name for path in locate.cache_folder().iterdir()} <= {"build.lock"}


def test_every_build_that_has_slow_code_says_so(toolkit, capsys):
    toolkit.file(".slows").write_text("matmul-wgmma.cu")
    for _ in range(2):
        assert build._main(["--core", "--archs", "9.0"]) == 0
        (warning,) = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
        assert "matmul/wgmma.cu" in warning and "Loss: planted" in warning


def test_the_core_is_resolved_once_and_precompile_tries_again(toolkit, monkeypatch):
    for module in (locate, build):
        monkeypatch.setattr(module, "this_machine", lambda: HOPPER)
    stub_core(toolkit.file(".library"))
    toolkit.file(".fails").touch()
    for _ in range(2):
        with pytest.raises(CoreError, match="planted"):
            locate.load_core()
        toolkit.file(".fails").unlink(missing_ok=True)
    assert build.precompile() == locate.load_core().path and locate.load_core() is locate.load_core()


def test_each_source_is_compiled_for_the_architectures_that_keep_its_kernels(toolkit, monkeypatch):
    install_headers(monkeypatch, cutlass="4.2.0")
    (sources.KERNELS / "vendor").mkdir(exist_ok=True)
    guarded = "#ifndef {}\n__global__ void {}() {{}}\n#endif\n".format
    for name, text in {
        "hopper.cu": guarded("GEMCUT_NO_WGMMA", "a"),
        "both.cu": guarded("GEMCUT_NO_WGMMA", "b") + guarded("GEMCUT_NO_WARP_BF16_MMA", "c"),
        "host.cu": "",
        "vendor/x_sm80.cu": "",
        "vendor/x_sm100.cu": "",
    }.items():
        (sources.KERNELS / name).write_text(text)

    def codes(flags):
        return " ".join(flag.rpartition("_")[2] for flag in flags if flag.startswith("-gencode"))

    build._main(["--core"])
    compiled = toolkit.compiled()
    assert codes(compiled["hopper.cu"]) == "90a" and codes(compiled["x_sm100.cu"]) == "100f"
    assert codes(compiled["both.cu"]) == codes(compiled["x_sm80.cu"]) == "80 89 90a 100f 120f 80"
    assert codes(compiled["host.cu"]) == "75 80 89 90a 100f 120f 80"

    build._main(["--core", "--archs", "7.5"])
    compiled = toolkit.compiled()
    assert "-DGEMCUT_NO_WGMMA=" in compiled["hopper.cu"] and "x_sm80.cu" not in compiled


def test_a_build_that_contradicts_its_gpu_is_refused(toolkit, monkeypatch, capsys):
    wrong = replace(availability.kernel_class("sm_80"), defines=frozenset())
    monkeypatch.setattr(availability.shipped, "kernel_class", lambda name: wrong)
    assert build._main(["--core", "--archs", "8.0"]) == 1
    assert "GEMCUT_NO_" in capsys.readouterr().err and toolkit.calls() == []


def test_optional_parts_follow_their_headers(toolkit, monkeypatch):
    (sources.KERNELS / "jax").mkdir(exist_ok=True)
    (sources.KERNELS / "jax" / "extra.cu").touch()

    def manifest():
        return Manifest.read(locate.locate(HOPPER).parent)

    assert "pip install jax" in manifest().left_out["jax"] and "extra.cu" not in toolkit.compiled()
    install_headers(monkeypatch, jax="0.6.2")
    assert manifest().headers == {"jax": "0.6.2"} and "jax" not in manifest().left_out
    assert "/include/jax" in toolkit.compiled()["extra.cu"]

    # One that does not compile costs a local build only that part, once, and fails a release.
    install_headers(monkeypatch, jax="0.7.0")
    toolkit.file(".fails").write_text("extra")
    assert "planted" in manifest().left_out["jax"] and "planted" in manifest().left_out["jax"]
    assert toolkit.links() == 1 and build._main(["--core"]) == 1

    install_headers(monkeypatch, jax="0.8.0")
    toolkit.nvcc.unlink()
    assert manifest().headers == {"jax": "0.7.0"}


def test_headers_of_another_series_count_as_absent(tmp_path, monkeypatch):
    (tmp_path / "made_up-3.9.dist-info").mkdir()
    (tmp_path / "made_up-3.9.dist-info" / "METADATA").write_text("Name: made-up\nVersion: 3.9\n")
    (tmp_path / "include").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    part = replace(parts.PARTS[0], package="made-up", folder="include")
    assert part.headers() is None and replace(part, package="not-installed").headers() is None
    assert replace(part, series="3.").headers() == parts.Headers("3.9", tmp_path / "include")


@pytest.fixture
def shipped(toolkit):
    assert build._main(["--core", "--archs", "9.0"]) == 0
    return nvidia.SHIPPED / "cu13" / LIBRARY


def test_a_shipped_core_comes_first_if_it_fits(toolkit, shipped, capsys):
    manifest = json.loads(shipped.with_name("core.json").read_text())
    expected = {"abi": abi.ABI, "cuda": "13.0", "archs": ["90a"], "ptx": [], "sha256": file_hash(shipped)}
    assert expected.items() <= manifest.items() and "-O3" in manifest["flags"]
    assert locate.locate(replace(HOPPER, gpus=((8, 0),))) != shipped
    assert "sm_80" in capsys.readouterr().err
    toolkit.nvcc.unlink()
    assert locate.locate(HOPPER) == shipped
    with pytest.raises(CoreError, match=r"no prebuilt core for CUDA 12, only cu13.*cuda-nvcc=12"):
        locate.locate(replace(HOPPER, major=12))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda core: core.with_name("core.json").unlink(), "unreadable"),
        (lambda core: core.write_text("cut short"), "damaged"),
        (lambda core: (sources.KERNELS / "matmul/gather.cu").write_text("// edited"), "sources have changed"),
    ],
)
def test_a_spoilt_shipped_core_is_passed_over(shipped, capsys, spoil, reason):
    spoil(shipped)
    assert locate.locate(HOPPER) != shipped and reason in capsys.readouterr().err


@pytest.mark.parametrize("field", ["abi", "cuda", "archs", "ptx"])
@pytest.mark.parametrize("value", [None, "", "90", 9.5, [90], ["sm"], {"90": 1}])
def test_a_manifest_with_a_wrong_field_rejects_the_core(shipped, field, value):
    path = shipped.with_name("core.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {field: value}))
    with pytest.raises(CoreError, match=r"unreadable|ABI"):
        locate.shipped_core(HOPPER)


def test_a_named_core(shipped, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    named = stub_core(tmp_path / "own" / LIBRARY, abi.ABI + 1)
    (tmp_path / "link.so").symlink_to(named)
    monkeypatch.setenv("GEMCUT_CORE", "~/link.so")
    assert locate.locate(HOPPER) == named
    with pytest.raises(CoreError, match=f"has ABI {abi.ABI + 1}, and this gemcut needs ABI {abi.ABI}"):
        locate.resolve(HOPPER)
    with pytest.raises(CoreError, match="does not load as a gemcut core"):
        abi.Core(shipped)

    named.with_name("core.json").write_text(shipped.with_name("core.json").read_text())
    assert locate.locate(HOPPER) == named
    assert locate.locate(replace(HOPPER, gpus=((8, 0),))) != named and "sm_80" in capsys.readouterr().err
    named.with_name("core.json").write_text("{")
    assert locate.locate(HOPPER) not in (named, shipped) and "unreadable" in capsys.readouterr().err
    for wrong in (tmp_path / LIBRARY, shipped.with_name("core.json"), tmp_path):
        monkeypatch.setenv("GEMCUT_CORE", str(wrong))
        assert locate.locate(HOPPER) != wrong and f"GEMCUT_CORE={wrong}" in capsys.readouterr().err


def test_the_order_of_the_search_for_nvcc(toolkit, tmp_path, monkeypatch):
    pip = tmp_path / "nvidia"
    monkeypatch.setattr(nvcc, "find_spec", lambda name: SimpleNamespace(submodule_search_locations=[pip]))
    homes = [tmp_path / "path", pip / "cu13", pip / "cuda_nvcc", pip / "cu14", pip / "cu12", tmp_path / "usr"]
    monkeypatch.setenv("CUDA_PATH", str(homes[0]))
    monkeypatch.setenv("PATH", str(homes[-1] / "bin"))
    for index, each in enumerate([toolkit, *map(Toolkit, homes)]):
        assert nvcc.find_nvcc(13).path == each.nvcc
        each.nvcc.write_text(each.nvcc.read_text().replace("13.0", "12.9" if index % 2 else "unknown"))
    assert nvcc.find_nvcc(12).home == homes[0]
    with pytest.raises(CoreError, match=r"gives no version.*is CUDA 12"):
        nvcc.find_nvcc(13)


def test_what_an_nvcc_cannot_build_is_refused_beforehand(toolkit, monkeypatch):
    for version, archs, needed in [
        ((12, 3), "8.0", "12.4"),
        ((12, 6), "10.0", "12.8"),
        ((13, 0), "7.0", "nvcc 12"),
    ]:
        with pytest.raises(CoreError, match=needed):
            nvcc.Nvcc(toolkit.nvcc, version).check(Targets.parse(archs))
    monkeypatch.setenv("GEMCUT_JIT_ALLOW_OLD_CUDA", " Yes ")
    nvcc.Nvcc(toolkit.nvcc, (12, 3)).check(Targets.parse("8.0"))
    monkeypatch.delenv("CXX")
    with pytest.raises(CoreError, match=r"needs g\+\+"):
        locate.locate(HOPPER)


def test_exit_statuses(toolkit, monkeypatch, capsys):
    monkeypatch.setattr(build, "this_machine", lambda: NO_GPU)
    for arguments, status, message in [
        ([], 1, "--no-gpu-required"),
        (["--no-gpu-required"], 2, "TORCH_CUDA_ARCH_LIST"),
        (["--core", "--archs", ""], 1, "not a list"),
        (["--core", "--archs", "8.0;x"], 1, "not a list"),
        (["--core", "--cuda-home", "nowhere"], 1, "in nowhere"),
    ]:
        assert build._main(arguments) == status and message in capsys.readouterr().err
    stub_core(toolkit.file(".library"))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    assert build._main(["--no-gpu-required"]) == 0
    assert capsys.readouterr().out == f"{locate.cache_folder() / LIBRARY}\n"


@pytest.fixture(scope="module")
def core():
    try:
        nvcc.find_nvcc(this_machine().major)
    except CoreError as error:
        pytest.skip(str(error))
    environment = {"TORCH_CUDA_ARCH_LIST": "" if this_machine().gpus else "9.0"} | dict(os.environ)
    command = [sys.executable, "-m", "gemcut.build", "--no-gpu-required"]
    return abi.Core(Path(subprocess.check_output(command, env=environment, text=True).strip()))


def test_the_real_core_has_every_part_whose_headers_were_there(core):
    manifest = Manifest.read(core.path.parent)
    assert not manifest.headers.keys() & manifest.left_out.keys(), manifest.left_out


def test_the_real_core_links_no_framework(core):
    needed = subprocess.run(["ldd", core.path], capture_output=True, text=True, check=True).stdout
    assert "libc.so" in needed and not any(
        name in needed for name in ("libtorch", "libc10", "libpython", "libcu")
    )
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "-j", core.path], text=True).split()
    assert "gemcut_abi" in symbols and all(name.startswith("gemcut_") for name in symbols)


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


@pytest.mark.parametrize("multiprocessors", [132, 114, 16])
def test_every_problem_has_a_hopper_tiling(core, multiprocessors):
    shapes = [(1, 64), (576, 576), (50257, 768), (4096, 14336), (152064, 3584)]
    calls = itertools.product(shapes, [1, 17, 129, 1000, 65537], ["float16", "bfloat16"], (0, 1), (0, 1))
    weights = {kind: weight_struct(formats.pack(make(16, 1024))) for kind, make in KINDS.items()}
    for (kind, weight), ((n, k), rows, dtype, in_range, invariant) in itertools.product(
        weights.items(), calls
    ):
        weight.n, weight.k, weight.fits_float16 = n, k, in_range
        call = abi.Matmul(weight=weight, m=rows, type=abi.TYPE_CODES[dtype], invariant=invariant)
        in_fp8 = ["w8a8"] * kind.startswith("fp8") + ["w4a8"] * kind.startswith(FOUR_BIT)
        for kernel in ["wgmma", *([] if invariant else in_fp8)]:
            tiling = abi.Tiling()
            status = core.hopper_tiling(call, abi.KERNEL_CODES[kernel], multiprocessors, 232448, tiling)
            assert status == 0, (kind, n, k, rows, kernel)
            assert not invariant or tiling.split == tiling.teams == 1
            rounds = kernel == "wgmma" and not kind.startswith(("nvfp4", "mxfp4"))
            if rounds and dtype == "float16" and not in_range:
                assert tiling.tokens <= 32  # wider ones round the weights to float16
