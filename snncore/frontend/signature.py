"""Reads a step's arguments: its inputs, then its states, then its keyword-only parameters."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from snncore.errors import TraceError
from snncore.program.trace import Step, name_of


class Signature(NamedTuple):
    positional: tuple[str, ...]
    params: tuple[str, ...]
    defaults: dict[str, Any]


def read_signature(step: Step) -> Signature:
    if not callable(step):
        raise TypeError(f"step must be a function, but got {step!r:.80}")
    arguments = inspect.signature(step).parameters.values()
    keywords = [a for a in arguments if a.kind is a.KEYWORD_ONLY]
    positional = [a.name for a in arguments if a.kind <= a.POSITIONAL_OR_KEYWORD]
    has_default = any(a.default is not a.empty for a in arguments if a.name in positional[1:])
    if has_default or not positional or len(positional) + len(keywords) != len(arguments):
        raise TraceError(
            f"cannot trace the step {name_of(step)}{inspect.signature(step)}: name each argument, "
            "as in step(x, v, *, tau): the inputs, the states, then keyword-only parameters. "
            "Only those may have defaults: a state starts from `initial` or `state`."
        )
    defaults = {a.name: a.default for a in keywords if a.default is not a.empty}
    return Signature(tuple(positional), tuple(a.name for a in keywords), defaults)


def as_mapping(argument: str, given: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(
            f"{argument} must map names to values, but got a {type(given).__name__}. Give it as a "
            "dict. Several inputs go to scan in one tuple."
        )
    return {} if given is None else given


def check_names(argument: str, given: Iterable[str], kind: str, known: tuple[str, ...]) -> None:
    for name in given:
        if name not in known:
            raise ValueError(
                f"{argument} names {name!r}, but the step's {kind} are {list(known)}. States are "
                "its positional arguments after the inputs, and parameters its keyword-only ones."
            )
