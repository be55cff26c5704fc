"""Config files, read as people save them, with errors that name the file and the key."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import regex  # type: ignore[import-untyped]

from gemcut.checkpoints.keys import HARMLESS, REFUSED
from gemcut.errors import CheckpointError

MAX_JSON_BYTES = 128 << 20  # the index of a large mixture of experts has tens of megabytes
MAX_JSON_DEPTH = 100  # configs are copied, compared and printed by recursion
MATCH_SECONDS = 1.0
MAX_PATTERN_SIZE = 1 << 16  # with its repeats written out, which is how it is compiled
REQUIRED: Any = object()
_ELSEWHERE = "use another checkpoint of this model, or quantise the original with `gemcut quantize`"
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number with a decimal point",
    str: "a string",
    list: "a list",
    dict: "an object",
}


def read_json(path: Path) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values and values[key] != value:
                raise CheckpointError(f"{path} gives {key!r} twice, with different values; delete one")
            values[key] = value
        return values

    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise CheckpointError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MiB; is it a config?")
        # Given bytes, json tells UTF-8 from UTF-16 and drops a byte-order mark.
        values = json.loads(path.read_bytes(), object_pairs_hook=unique)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}); repair it or fetch it again") from error
    if _depth(values) > MAX_JSON_DEPTH:
        raise CheckpointError(f"{path} is nested over {MAX_JSON_DEPTH} deep; repair it or fetch it again")
    if not isinstance(values, dict):
        raise CheckpointError(f"{path} should hold a JSON object; repair it or fetch it again")
    return values


@dataclass(frozen=True)
class Settings:
    """One object of a quantisation config. The case of a key does not matter, and null means absent."""

    values: dict[str, Any]
    file: Path
    path: str = ""

    def error(self, key: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: {self.path}{key} {problem}")

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        found = [value for name, value in self.values.items() if name.lower() == key.lower()]
        if any(value != found[0] for value in found[1:]):
            raise self.error(key, "is given twice, with different values; delete one")
        if not found or found[0] is None:
            if default is REQUIRED:
                raise self.error(key, "is missing; add it, or use another checkpoint of this model")
            return default
        value = _whole(found[0]) if kind is int else found[0]
        if type(value) is not kind:
            raise self.error(key, f"should be {_KINDS[kind]}, not {value!r:.80}; correct it")
        return value

    def section(self, key: str, default: Any = REQUIRED) -> "Settings":
        return Settings(self.get(key, dict, default), self.file, f"{self.path}{key}.")

    def sections(self, key: str) -> dict[str, "Settings"]:
        """An object of objects, whose keys are names or patterns and so keep their case."""
        entries = self.section(key, {})
        return {
            name: Settings({name: value}, self.file, entries.path).section(name, {})
            for name, value in entries.values.items()
        }

    def choice(self, key: str, supported: Collection[Any], default: Any = REQUIRED) -> Any:
        """One of the supported numbers or lower-case words, whose hyphens may be underscores."""
        value = self.get(key, type(next(iter(supported))), default)
        for choice in supported:
            if _spelling(value) == _spelling(choice):
                return choice
        raise self.error(
            key,
            f"is {value!r:.80}, which gemcut does not support (it reads {', '.join(map(str, supported))}); "
            f"{_ELSEWHERE}",
        )

    def refuse_other_keys(self, own: Collection[str]) -> None:
        """Refuses any unknown key that is set, since it might change what the stored weights mean."""
        self.refuse_known_keys()
        for key, value in self.values.items():
            if _is_set(value) and key.lower() not in own and key.lower() not in HARMLESS:
                raise self.error(
                    f"{key:.80}",
                    f"is {value!r:.80}, and gemcut does not know that setting; if it does not change "
                    f"what the stored weights mean, delete it, and otherwise {_ELSEWHERE}",
                )

    def refuse_known_keys(self) -> None:
        for key, value in self.values.items():
            if _is_set(value) and key.lower() in REFUSED:
                raise self.error(key, f"is {value!r:.80}, so {REFUSED[key.lower()]}; {_ELSEWHERE}")

    def dynamic_keys(self, name: str) -> list[str]:
        """The patterns of GPTQModel's `dynamic` that match a layer. One that starts `-:` excludes it."""
        return [
            pattern
            for pattern in self.get("dynamic", dict, {})
            if self.matches("dynamic", pattern.removeprefix("+:").removeprefix("-:"), name)
        ]

    def names(self, key: str) -> list[str]:
        names: list[str] = self.get(key, list, [])
        if not all(isinstance(name, str) for name in names):
            raise self.error(key, "should be a list of strings; correct it")
        return names

    def count(self, key: str) -> int:
        value: int = self.get(key, int)
        if not 0 < value < 2**31:
            raise self.error(key, f"should be a positive size, not {value!r:.80}; correct it")
        return value

    def group_size(self, default: Any = REQUIRED) -> int:
        size: int = self.get("group_size", int, default)
        if size < 1 and size != -1:
            raise self.error("group_size", f"is {size}; it must be positive, or -1 for a whole row")
        return size

    def block(self, key: str) -> tuple[int, int]:
        block = [_whole(size) for size in self.get(key, list)]
        if len(block) != 2 or not all(type(size) is int and 0 < size < 2**31 for size in block):
            raise self.error(key, f"should be two positive sizes such as [128, 128], not {block!r:.80}")
        return block[0], block[1]

    def matches(self, key: str, pattern: str, name: str) -> bool:
        """Whether a regular expression that the config gives under `key` matches the start of `name`."""
        try:
            if _written_out(pattern) > MAX_PATTERN_SIZE:
                raise ValueError("its repeats are too large")
            return regex.match(pattern, name, timeout=MATCH_SECONDS) is not None
        except Exception as error:  # regex refuses a pattern in many ways
            raise self.error(
                key, f"has the unusable pattern {pattern!r:.80} ({error}); correct it"
            ) from error


def _whole(value: Any) -> Any:
    """Some tools write every number with a decimal point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_set(value: Any) -> bool:
    return value is not False and value not in (None, "", [], {})


def _depth(values: Any) -> int:
    depth, level = 0, [values]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [value for item in level for value in (item.values() if isinstance(item, dict) else item)]
    return depth


@lru_cache(1024)
def _written_out(pattern: str) -> int:
    """About how long a pattern is once `(ab){2}` has become `abab`."""
    sizes, last = [0], 0  # of each open group, and of what a repeat would apply to
    for token in re.finditer(r"\\.|\[[^][]+\]|\{(\d+)[,\d]*\}|.", "".join(pattern.split())):
        if token[0] == "(":
            sizes.append(0)
        elif token[0] == "+" or token[1]:
            copies = int(token[1] or 1)
            sizes[-1] += last * copies
            last *= copies + 1
        else:
            last = sizes.pop() if token[0] == ")" and sizes[1:] else 1
            sizes[-1] += last
    return sum(sizes)


def _spelling(value: Any) -> str:
    return str(value).strip().lower().replace("_", "-")
