"""What the sources and DEVICES.toml say that each GPU can run, held against the compiler and the binary."""

import pickle
import re
import shutil
import subprocess
from collections import defaultdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gemcut.availability import (
    BuildContradictsDevice,
    CompiledOut,
    ExpectedAbsent,
    Family,
    Guard,
    Kernel,
    KernelClass,
    Node,
    NotCompiled,
    NotNative,
    Pattern,
    Rule,
    Sources,
    TableError,
    UnknownDevice,
    availability,
    check_build,
    check_targets,
    device_table,
    guard_of,
    kernel_class,
    kernel_sources,
    kernel_status,
    kernels_in,
    names_word,
    parse_devices,
    parse_model,
    shipped,
    without_fp4_kernel,
)
from gemcut.core import locate, vendor
from gemcut.core.abi import Core
from gemcut.core.machine import this_machine
from gemcut.core.manifest import Manifest
from gemcut.core.nvcc import find_nvcc
from gemcut.errors import CoreError

FP4 = "mma_sync.fp4_block_scale"
NO, HAS = Guard("NO", "ifndef", FP4), Guard("HAS", "ifdef", "wgmma.fp8")
GUARDS = NO, HAS
K = "__global__ void k(int x) {}\n"
TABLE = device_table()
CLASSES = list(dict.fromkeys(device.cls for device in TABLE.devices))


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("gemm(", True),
        ("gemm", True),
        ("gemm_v2", False),
        ("sgemm", False),
        ("sgemm gemm", True),
        ("égemm", True),
    ],
)
def test_names_word(text, found):
    assert names_word(text, "gemm") is found


@pytest.mark.parametrize(
    ("text", "guard"),
    [
        (K, None),
        ("#ifndef NO\n#endif\n", None),
        *(
            (f"{test}\n{K}#endif", NO)
            for test in ("#ifndef NO", "#if !defined(NO)", " #  if ! defined NO // why")
        ),
        *((f"{test}\n{K}#endif", HAS) for test in ("#ifdef HAS", "#if defined( HAS )", "#if (defined HAS)")),
        *((f"{test}\n{K}#endif", None) for test in ("#ifdef NO", "#ifndef HAS", "#ifndef NONE", "#if NO")),
        (f"#if !defined(NO) || X\n{K}#endif", None),
        (f"#ifndef NO\n#endif\n{K}", None),
        (f"#ifdef NO\n#else\n{K}#endif", NO),
        (f"#ifndef HAS\n#else\n{K}#endif", HAS),
        (f"#ifndef NO\n#else\n{K}#endif", None),
        (f"#ifdef NO\n#elif X\n{K}#endif", None),
        (f"#if X\n#elif !defined(NO)\n{K}#endif", None),
        (f"#ifdef NO\n#elif X\n#else\n{K}#endif", NO),
        (f"#ifndef NO\n#if X\n#else\n{K}#endif\n#endif", NO),
        (f"#ifndef NO\n#ifdef HAS\n{K}#endif\n#endif", HAS),
        (f"#ifndef NO\n#ifdef HAS\n#else\n{K}#endif\n#endif", NO),
        (f"#ifndef NO\n{K}#endif\n#ifdef HAS\n{K}#endif", NO),
        (f"#ifndef NO\n{K}#else\n{K}#endif", None),
        ("#ifndef NO\n__global__\nvoid\n\nk (int x) {}\n#endif", NO),
        ("#ifndef NO\n__global__\nvoid\n\n\nk(int x) {}\n#endif", None),
        ("#ifndef NO\n__global__ void k_2() {}\n__global__ void ok() {}\n#endif", None),
        (f"#ifndef NO\n{K}#endif\nvoid launch() {{ k<<<1, 1>>>(0); }}\n\n\nvoid f() {{ k(1); }}", NO),
        ("#define M(name) __global__ void name() {}\n#ifndef NO\nM(k)\n#endif", NO),
        ("#ifndef NO\n#define M(name) __global__ void name() {}\n#endif\nM(k)", None),
        (
            "#define M(t, a, b) \\\n__global__ void \\\na ## b(t x) {}\n#ifdef HAS\nM(f(1, 2),\n, k)\n#endif",
            HAS,
        ),
        ("#define M(a) __global__ void a() {}\n#define N(a) M(a##2) M(a)\n#ifndef NO\nN(k)\n#endif", NO),
        ("#define M(a) __global__ void a##_2() {}\n#ifndef NO\nM(k)\n#endif", None),
        ("#define M(a) __global__ void a() {}\n#undef M\n#ifndef NO\nM(k)\n#endif", None),
        ("#define M(a) void a() {}\n#ifndef NO\nM(k)\n#endif", None),
    ],
)
def test_guard_of(text, guard):
    assert guard_of(text, "k", GUARDS) == guard_of(text.replace("\n", "\r\n"), "k", GUARDS) == guard


DECOYS = st.lists(
    st.sampled_from(["#endif", "#else", "#ifndef NO", "__global__ void k() {}", "'", "x"]), max_size=3
)
NOISE = st.one_of(
    DECOYS.map(lambda parts: "// " + " \\\n".join(parts)),
    DECOYS.map(lambda parts: '/* "\n' + "\n".join(parts) + "\n// */"),
    DECOYS.map(lambda parts: 'f("/* \\" \\\n' + "\\\n".join(parts) + '");'),
    DECOYS.map(lambda parts: 'f(R"x()"\n' + "\n".join(parts) + '\n)x");'),
    DECOYS.map(lambda parts: "#define UNUSED \\\n" + " \\\n".join(parts)),
    st.sampled_from(["f('\"', '\\'', 1'000); /* '\n#endif */", "", "__global__ void other() {}"]),
)
# An opening test, and the guard of its first branch and of its #else.
TESTS = st.sampled_from(
    [
        ("#ifndef NO", NO, None),
        ("# if /* not\n HAS */ ! defined \\\n (NO)", NO, None),
        ("#if\\\ndef N\\\nO", None, NO),
        ("#ifdef HAS // #endif", HAS, None),
        ("#if !defined HAS", None, HAS),
        ("#if X > 1", None, None),
    ]
)


@st.composite
def regions(draw, guard=None, depth=0):
    """Lines of source, and the guard of each definition of k in them."""
    lines, found = [], []
    for kind in draw(st.lists(st.sampled_from(["noise", "kernel", "if", "if"]), max_size=3)):
        if kind == "noise" or (kind == "if" and depth == 3):
            lines.append(draw(NOISE))
        elif kind == "kernel":
            lines.append(draw(st.sampled_from([K, "__glo\\\nbal__ void /* */ \\\n k() {}", "MAKE(k)"])))
            found.append(guard)
        else:
            test, first, otherwise = draw(TESTS)
            later = [branch for branch in [("#elif Y", None), ("#else", otherwise)] if draw(st.booleans())]
            for directive, own in [(test, first), *later]:
                inner, guards = draw(regions(own or guard, depth + 1))
                lines += [directive, *inner]
                found += guards
            lines.append("#endif")
    return lines, found


@settings(max_examples=150)
@given(regions())
def test_the_scanner_sees_through_comments_strings_nesting_and_continuations(region):
    lines, found = region
    text = "\n".join(["#define MAKE(name) \\\n __global__ void name() {}", *lines])
    assert guard_of(text, "k", GUARDS) == (found[0] if found and all(found) else None)
    assert ("k" in kernels_in(text)) == bool(found)


@given(st.lists(st.sampled_from([*"\"'\\\n(),#k ", "/*", "//", "#if", "#else", "#endif", "#define k(k)", K])))
def test_the_scanner_takes_any_text(parts):
    assert guard_of("".join(parts), "k", GUARDS) is None


def test_attributes_are_not_taken_for_a_kernels_name():
    text = "__global__ void __cluster_dims__(2) __launch_bounds__(f(1), 2)\n a(int) {}\n" + K
    assert kernels_in(text) == ("a", "k")


DEVICES = """schema_version = 1
[[device]]
id = "gpu"
class = "c"
arch = "sm_120"
compute_capability = "12.0"
mma_family = "mma_sync"
native_mma = { bf16 = true, fp4_block_scale = true, fp8 = false }
[[guard]]
macro = "NO"
polarity = "ifndef"
requires = "mma_sync.fp4_block_scale"
"""
WITH_FP4, WITHOUT = parse_devices(DEVICES).device("gpu"), TABLE.device("b200")


def test_a_devices_native_set():
    assert WITH_FP4.native == {"mma_sync.bf16", FP4} and parse_devices(DEVICES).guards == (NO,)
    assert [device.id for device in TABLE.devices if FP4 in device.native] == ["rtx5090", "gb10"]
    assert [d.id for d in TABLE.devices if "tcgen05.fp4_block_scale" in d.native] == ["b200", "b300"]
    assert not [kind for kind in TABLE.device("h100").native if "fp4" in kind]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        *((line, "", f"lacks `{line.split()[0]}`") for line in DEVICES.splitlines() if "=" in line),
        ("version = 1", "version = 2", "schema_version 2"),
        ("[[guard]]", DEVICES[19 : DEVICES.index("macro")], "'gpu' twice"),
        ("macro =", "note = 1\nmacro =", "unknown key 'note'"),
        ('"ifndef"', '"if"', "unknown polarity"),
        ('"mma_sync"', '"wmma"', "unknown family"),
        ('"mma_sync.fp4', '"wmma.fp4', "unknown family"),
        ("bf16 =", "bf8 =", "unknown kind"),
        ('.fp4_block_scale"', '"', "unknown kind"),
        ("bf16 = true", "bf16 = 1", "true or false"),
        ('"12.0"', '"12"', "compute_capability"),
        ("[[device]]", "[[device", "not valid TOML"),
    ],
)
def test_a_malformed_table_is_a_typed_error(old, new, message):
    with pytest.raises(TableError, match=message):
        parse_devices(DEVICES.replace(old, new))


def test_finding_a_device():
    assert TABLE.device("NVIDIA GeForce RTX 4090").id == TABLE.device("4090").id == "rtx4090"
    for name, cls, like in [
        ("sm_87", "sm_80", "a10"),
        ("12.2", "sm_120f", "gb10"),
        ("13.0", "sm_80", "a100"),
    ]:
        assert (TABLE.device(name).cls, TABLE.device(name).native) == (cls, TABLE.device(like).native)
    assert TABLE.device("6.1").native == frozenset()
    with pytest.raises(UnknownDevice, match="v100, t4, a100"):
        TABLE.device("z80")


def test_model_toml():
    assert parse_model('[expected_absent.m]\nk = "why"') == {("m", "k"): "why"} and parse_model("") == {}
    for text in ("expected_absent = 1", '[expected_absent]\nm = "why"', "[expected_absent.m]\nk = true"):
        with pytest.raises(TableError):
            parse_model(text)
    with pytest.raises(TableError, match="not valid TOML"):
        parse_model("k = " + "9" * 5000)


def a_class(*defines):
    return KernelClass("c", frozenset({"m"}), frozenset(defines))


SOURCE = f"#ifndef NO\n{K}#endif\n#ifdef HAS\n__global__ void h() {{}}\n#endif\n__global__ void plain() {{}}"
SOURCES = Sources({"m": SOURCE, "unbuilt": K})
DECLARED = Sources(SOURCES.modules, {Kernel("m", "k"): "why", Kernel("m", "gone"): "why"})


@pytest.mark.parametrize(
    ("device", "cls", "sources", "kernel", "status", "words"),
    [
        (WITH_FP4, a_class(), SOURCES, ("unbuilt", "k"), (NotCompiled(), None), "does not build"),
        (WITH_FP4, a_class(), DECLARED, ("m", "gone"), (NotCompiled(), None), "does not build"),
        (WITHOUT, a_class("NO"), DECLARED, ("m", "k"), (ExpectedAbsent("why"), None), "why"),
        (WITHOUT, a_class("NO"), SOURCES, ("m", "plain"), (None, None), ""),
        (WITHOUT, a_class("NO=1"), SOURCES, ("m", "k"), (CompiledOut("NO", FP4), FP4), f"-DNO.*{FP4}"),
        (WITHOUT, a_class(), SOURCES, ("m", "k"), (NotNative(FP4), FP4), FP4),
        (WITH_FP4, a_class("HAS"), SOURCES, ("m", "h"), (NotNative("wgmma.fp8"), "wgmma.fp8"), "wgmma.fp8"),
        (WITH_FP4, a_class(), SOURCES, ("m", "k"), (None, FP4), ""),
    ],
)
def test_kernel_status(device, cls, sources, kernel, status, words):
    assert kernel_status(device, cls, sources, GUARDS, kernel) == status
    assert status[0] is None or re.search(words, status[0].describe())


def test_availability_sorts_each_kernel_into_one_place():
    k, h, plain, gone = (Kernel("m", name) for name in ("k", "h", "plain", "gone"))
    rules = [Rule((plain, k), caps=("z",)), Rule((k, h, gone), caps=("a", "z"))]
    found = availability(WITH_FP4, a_class(), SOURCES, rules, GUARDS)
    assert (found.kernels, list(found.absent), found.caps) == ((k, plain), [gone, h], ("a", "z"))
    assert list(found.requires.items()) == [(h, "wgmma.fp8"), (k, FP4)]


@pytest.mark.parametrize("defined", [False, True])
def test_check_build(defined):
    cls = a_class(*["NO", "HAS"] * defined)
    agrees, contradicts = (WITHOUT, WITH_FP4) if defined else (WITH_FP4, WITHOUT)
    check_build(agrees, cls, GUARDS)
    with pytest.raises(BuildContradictsDevice, match="compiles out" if defined else "keeps code") as caught:
        check_build(contradicts, cls, GUARDS)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.device, error.cls, error.macro, error.kind) == (contradicts.id, "c", "NO", FP4)
    assert error.defined is defined


def test_every_target_agrees_with_its_devices_and_a_wrong_table_stops_the_build(monkeypatch):
    check_targets([*(name.removeprefix("sm_") for name in CLASSES), "61", "86", "90", "100", "103a", "121a"])
    text = (shipped.KERNELS / "DEVICES.toml").read_text().replace("fp8 = true", "fp8 = false")
    monkeypatch.setattr(shipped, "device_table", lambda: parse_devices(text))
    with pytest.raises(BuildContradictsDevice, match="GEMCUT_NO_WGMMA_FP8"):
        check_targets(["90a"])


W4A4 = Pattern("linear", "nvfp4", "nvfp4")


@pytest.mark.parametrize(
    ("rule", "family", "pattern", "covered"),
    [
        ([True, False], [], W4A4, True),
        ([True, None], [], W4A4, False),
        ([False], [False, None], W4A4, False),
        ([], [None, True], W4A4, True),
        ([True], [True], Pattern("linear", "fp8"), False),
        ([True], [], Pattern("linear"), True),
    ],
)
def test_without_fp4_kernel(rule, family, pattern, covered):
    w4a4 = Node("linear", "nvfp4", ("nvfp4",))
    circuit = [Node("linear", "nvfp4", ("bf16", "nvfp4")), w4a4, Node("add", None, ("nvfp4",)), w4a4]
    rules, families = [Rule(tuple(rule), (Pattern("norm"), pattern))], [Family(tuple(family), (pattern,))]
    assert without_fp4_kernel(circuit, rules, families, lambda answer: answer) == ([] if covered else [1, 3])


def test_every_guard_is_in_the_table_and_in_use():
    in_use = {
        guard_of(text, name, TABLE.guards)
        for text in kernel_sources().modules.values()
        for name in kernels_in(text)
    }
    assert in_use == {*TABLE.guards, None}
    assert kernel_class("sm_70").defines == {guard.macro for guard in TABLE.guards}


@pytest.mark.parametrize("cls", [*CLASSES, "sm_90", "sm_100", "sm_121a"])
def test_a_classes_defines_are_the_compilers(cls):
    try:
        nvcc = find_nvcc(13).path
    except CoreError:
        pytest.skip("needs nvcc 13")
    if cls == "sm_70":
        pytest.skip("nvcc 13 has no sm_70")
    target = f"-gencode=arch={cls.replace('sm', 'compute')},code={cls}"
    macros = output_of(
        nvcc, "-x", "cu", target, "-E", "-Xcompiler=-dM", shipped.KERNELS / "common/guards.cuh"
    )
    assert set(re.findall(r"#define (GEMCUT_\w+)", macros)) == kernel_class(cls).defines


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@cache
def built_core():
    """The core that is already built here, and the entry points in it for each architecture."""
    try:
        found = locate.survey(this_machine())
    except CoreError:
        found = None
    packages = getattr(find_spec("nvidia"), "submodule_search_locations", ())
    tools = [
        *(tool for root in packages for tool in Path(root).glob("*/bin/cuobjdump")),
        shutil.which("cuobjdump"),
    ]
    if not isinstance(found, locate.Ready) or not tools[0]:
        pytest.skip("needs a built core and cuobjdump")
    path, symbols, arch = found.path, defaultdict(set), None
    for line in output_of(tools[0], "--dump-elf-symbols", path).splitlines():
        if found := re.match(r"arch = (sm_\d+)", line):
            arch = found[1]
        elif re.search(r"\b(STO_)?ENTRY\b", line):
            symbols[arch].add(line.split()[-1])
    return path, symbols


@pytest.mark.parametrize("cls", CLASSES)
def test_the_kernels_called_available_are_exactly_those_in_the_binary(cls):
    path, symbols = built_core()
    if cls.removeprefix("sm_") not in Manifest.read(path.parent).targets.archs:
        pytest.skip(f"the core here was not built for {cls}")
    sources = kernel_sources()
    every = [Kernel(module, name) for module, text in sources.modules.items() for name in kernels_in(text)]
    in_binary = set()
    for symbol in symbols[cls.rstrip("af")]:
        (kernel,) = (kernel for kernel in every if f"{len(kernel.function)}{kernel.function}" in symbol)
        in_binary.add(kernel)
    cutlass = {kernel for kernel in every if kernel.function.startswith("cutlass_")}
    has_cutlass = any(vendor.compiled(Core(path), kernel.module) for kernel in cutlass)
    for device in TABLE.devices:
        if device.cls == cls:
            found = availability(device, kernel_class(cls), sources, [Rule(tuple(every))], TABLE.guards)
            assert in_binary == set(found.kernels) - (set() if has_cutlass else cutlass)
