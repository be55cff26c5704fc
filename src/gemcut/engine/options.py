"""What one request asks for, checked before it can reach a step that others share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

from gemcut.backend.torch.ops.sampling import Sampling
from gemcut.errors import ArgumentError

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
MOST_TOP_LOGPROBS = 20
MOST_STOPS, LONGEST_STOP = 64, 1024  # each token is checked against all of them
_RANGES = {
    "max_new_tokens": (Integral, 0, math.inf),
    "temperature": (Real, 0, 1e4),
    "top_k": (Integral, 0, math.inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.01, 100),
    "presence_penalty": (Real, -100, 100),
    "frequency_penalty": (Real, -100, 100),
    "seed": (Integral, -math.inf, math.inf),
    "top_logprobs": (Integral, 0, MOST_TOP_LOGPROBS),
}


@dataclass(frozen=True)
class Options:
    max_new_tokens: int | None = 64  # None goes on to the end of the context
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_tokens: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    json_schema: Mapping[str, Any] | None = None
    skip_special_tokens: bool = True

    @classmethod
    def checked(cls, given: Mapping[str, Any], vocabulary: int) -> "Options":
        """None stands for an option's default, except in `max_new_tokens`."""
        check_names(given)
        values = {
            name: value for name, value in given.items() if value is not None or name == "max_new_tokens"
        }
        for name, value in values.items():
            if name in _RANGES:
                values[name] = None if value is None else number(name, value, *_RANGES[name])
            elif type(getattr(cls, name)) is bool and not isinstance(value, bool):
                raise ArgumentError(f"`{name}` must be True or False, not {value!r:.80}")
        values["stop"] = _stops(values.get("stop", ()))
        values["stop_tokens"] = tuple(
            number("stop_tokens", token, Integral, 0, vocabulary - 1)
            for token in _several(values.get("stop_tokens", ()))
        )
        for name in ("logit_bias", "json_schema"):
            if not isinstance(values.get(name, {}), Mapping):
                raise ArgumentError(f"`{name}` must be a dict, not {values[name]!r:.80}")
        values["logit_bias"] = {
            number("a key of logit_bias", token, Integral, 0, vocabulary - 1): number(
                "logit_bias", bias, Real, -1e4, 1e4
            )
            for token, bias in values.get("logit_bias", {}).items()
        }
        values["top_k"] = min(values.get("top_k", 0), vocabulary)
        values["top_logprobs"] = min(values.get("top_logprobs", 0), vocabulary)
        return cls(**values)

    @property
    def draws(self) -> bool:
        return self.temperature >= GREEDY_BELOW

    @property
    def sampling(self) -> Sampling:
        if not self.draws:
            return Sampling(self.repetition_penalty)
        return Sampling(self.repetition_penalty, self.temperature, self.top_k, self.top_p, self.min_p)


def check_names(given: Mapping[str, Any]) -> None:
    names = [field.name for field in fields(Options)]
    for name in given.keys() - names:
        near = get_close_matches(name, names, 1)
        remedy = f"did you mean `{near[0]}`?" if near else f"the options are {', '.join(names)}"
        raise ArgumentError(f"there is no option `{name}`; {remedy}")


def number(name: str, value: Any, kind: type = Integral, least: float = 1, most: float = math.inf) -> Any:
    """`value` as Python's int or float, if it lies in the range."""
    given: Any = value
    if isinstance(value, kind) and not isinstance(value, bool) and least <= given <= most:
        return int(given) if kind is Integral else float(given)
    bounds = f" from {least} to {most}" if most < math.inf else f" of {least} or more" * (least > -math.inf)
    raise ArgumentError(
        f"`{name}` must be a {'whole ' * (kind is Integral)}number{bounds}, not {value!r:.80}"
    )


def _several(value: Any) -> Sequence:
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def _stops(value: Any) -> tuple[str, ...]:
    stops = tuple(_several(value))
    if len(stops) > MOST_STOPS or not all(isinstance(s, str) and 0 < len(s) <= LONGEST_STOP for s in stops):
        raise ArgumentError(
            f"`stop` takes up to {MOST_STOPS} texts of 1 to {LONGEST_STOP} characters, not {value!r:.80}"
        )
    return stops
