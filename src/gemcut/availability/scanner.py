"""Finds the kernels of a CUDA source, and the preprocessor regions that they are defined in."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from gemcut.availability.table import Guard

LOOKBACK = 3  # lines by which `__global__` may come before the kernel's name

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_START = r"(?<![A-Za-z0-9_])"
_SPLICE = r"\\\r?\n"
_NOT_CODE = re.compile(
    rf"""//(?:{_SPLICE}|[^\n])*
    | /\*.*?(?:\*/|\Z)
    | {_START}(?:u8|[uUL])?R"(?P<fence>[^\s()\\]*)\(.*?\)(?P=fence)"
    | "(?:{_SPLICE}|\\.|[^"\\\n])*"
    | '(?:\\.|[^'\\\n])+'
    | (?P<number>{_START}\d[\w.]*(?:'\w[\w.]*)+)  # its quotes only separate digits
    """,
    re.VERBOSE | re.DOTALL,
)
_DIRECTIVE = re.compile(r"\s*#\s*(\w*)(.*)", re.DOTALL)
_DEFINED = re.compile(rf"(!?)\s*defined(?:\s*\(\s*({_NAME})\s*\)|\s+({_NAME}))")
_CALL = re.compile(rf"{_START}({_NAME})\s*\(")
_DEFINE = re.compile(rf"\s*({_NAME})(?:\(([^)]*)\))?(.*)", re.DOTALL)


@dataclass(frozen=True)
class Branch:
    """A branch that is taken exactly when a macro is defined, or exactly when it is not."""

    macro: str
    defined: bool


@dataclass(frozen=True)
class _Macro:
    parameters: tuple[str, ...]
    body: str


def names_word(text: str, word: str) -> bool:
    return bool(word) and re.search(rf"{_START}{re.escape(word)}(?![A-Za-z0-9_])", text) is not None


def guard_of(text: str, func: str, guards: Iterable[Guard]) -> Guard | None:
    """The guard of the first definition of `func`, if there is one and every definition is guarded."""
    by_branch = {Branch(guard.macro, guard.polarity == "ifdef"): guard for guard in guards}
    lines, regions = _read(text)
    code, found = "\n".join(lines), []
    for call in _CALL.finditer(code):
        if call[1] != func:
            continue
        line = code.count("\n", 0, call.start())
        if any(names_word(near, "__global__") for near in lines[max(0, line - LOOKBACK) : line + 1]):
            found.append(next((by_branch[b] for b in reversed(regions[line]) if b in by_branch), None))
    return found[0] if found and all(found) else None


def kernels_in(text: str) -> tuple[str, ...]:
    """The names of the `__global__` functions, in order."""
    return tuple(dict.fromkeys(_kernel_names("\n".join(_read(text)[0]))))


def logical_lines(text: str) -> Iterator[tuple[str | None, str, int]]:
    """Each line's directive if it has one, the rest of it, and how many lines of the text it spans.

    Comments and the contents of literals are gone.
    """

    def blank(match: re.Match[str]) -> str:
        return match[0] if match["number"] else " " + " \\\n" * match[0].count("\n")

    for line in re.split(r"(?<!\\)\n", _NOT_CODE.sub(blank, text.replace("\r\n", "\n"))):
        span = line.count("\n") + 1
        if directive := _DIRECTIVE.fullmatch(line.replace("\\\n", "")):
            yield directive[1], directive[2].strip(), span
        else:
            # A splice within a word joins it. Any other stays a line break, so that distances are kept.
            yield None, re.sub(r"(?<=\w)\\\n(\w+)", "\\1\n", line).replace("\\\n", "\n"), span


@lru_cache(64)
def _read(text: str) -> tuple[list[str], list[tuple[Branch | None, ...]]]:
    """For each line of the text: its code, and the conditionals that are open there, outermost first."""
    lines: list[str] = []
    regions: list[tuple[Branch | None, ...]] = []
    open_branches: list[Branch | None] = []  # None where a branch depends on more than one macro
    otherwise: list[Branch | None] = []  # what each one's #else stands for
    defined: list[tuple[int, str, _Macro | None]] = []
    for directive, rest, span in logical_lines(text):
        if directive in ("if", "ifdef", "ifndef"):
            open_branches.append(branch := _tested(directive, rest))
            otherwise.append(branch and Branch(branch.macro, not branch.defined))
        elif directive in ("elif", "elifdef", "elifndef", "else") and open_branches:
            open_branches[-1] = otherwise[-1] if directive == "else" else None
        elif directive == "endif" and open_branches:
            del open_branches[-1], otherwise[-1]
        elif directive in ("define", "undef") and (parts := _DEFINE.match(rest)):
            parameters = tuple(name.strip() for name in (parts[2] or "").split(","))
            defined.append((len(lines), parts[1], None if parts[2] is None else _Macro(parameters, parts[3])))
        lines += (([] if directive is not None else rest.split("\n")) + [""] * span)[:span]
        regions += [tuple(open_branches)] * span
    return _with_invocations_replaced(lines, defined), regions


def _tested(directive: str, condition: str) -> Branch | None:
    if directive != "if":
        return Branch(condition, directive == "ifdef")
    while condition.startswith("(") and condition.endswith(")"):
        condition = condition[1:-1].strip()
    test = _DEFINED.fullmatch(condition)
    return test and Branch(test[2] or test[3], not test[1])


def _with_invocations_replaced(lines: list[str], defined: list[tuple[int, str, _Macro | None]]) -> list[str]:
    """Declares the kernels that a macro makes, on the line that invokes it."""
    code, names, result = "\n".join(lines), {name for _, name, _ in defined}, list(lines)
    for call in _CALL.finditer(code):
        if call[1] in names:
            line = code.count("\n", 0, call.start())
            latest = {name: macro for start, name, macro in defined if start <= line}
            macros = {name: macro for name, macro in latest.items() if macro}
            invocation = code[call.start() : _arguments(code, call.end())[1]]
            for name in _kernel_names(_expand(invocation, macros)):
                result[line] = f"__global__ void {name}(); {result[line]}"
    return result


def _expand(code: str, macros: Mapping[str, _Macro]) -> str:
    call = next((call for call in _CALL.finditer(code) if call[1] in macros), None)
    if call is None:
        return code
    arguments, end = _arguments(code, call.end())
    values = dict(zip(macros[call[1]].parameters, arguments, strict=False))
    body = re.sub(r"\s*##\s*", "##", macros[call[1]].body)
    body = re.sub(_START + _NAME, lambda word: values.get(word[0], word[0]), body).replace("##", "")
    others = {name: macro for name, macro in macros.items() if name != call[1]}  # none expands within itself
    return code[: call.start()] + _expand(body, others) + _expand(code[end:], macros)


def _arguments(code: str, start: int) -> tuple[list[str], int]:
    """The arguments that begin at `start`, and where their closing parenthesis ends."""
    arguments, depth = [], 1
    for mark in re.compile(r"[(),]").finditer(code, start):
        if depth == 1 and mark[0] != "(":
            arguments.append(code[start : mark.start()].strip())
            start = mark.end()
        depth += {"(": 1, ")": -1, ",": 0}[mark[0]]
        if depth == 0:
            return arguments, start
    return arguments, len(code)


def _kernel_names(code: str) -> Iterator[str]:
    for keyword in re.finditer(rf"{_START}__global__\b", code):
        call = _CALL.search(code, keyword.end())
        while call and call[1].startswith("__") and call[1].endswith("__"):  # such as __launch_bounds__
            call = _CALL.search(code, _arguments(code, call.end())[1])
        if call:
            yield call[1]
