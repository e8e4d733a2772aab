"""Splits a step's parameters into structure and run-time values, and finds the program for them."""

import contextlib
import inspect
import uuid
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snncore._torch import constant_under_compile
from snncore.errors import TraceError
from snncore.frontend.captured import CapturedValues
from snncore.frontend.validation import validate_trace
from snncore.program.graph import Formats
from snncore.program.program import Program
from snncore.program.trace import Step, name_of, trace
from snncore.runtime.spike import Surrogate
from snncore.runtime.values import Value, as_operand, is_number, no_gradient

# (name, kind, detail) for each parameter. The kind is None for a run-time value, _FIXED with the
# value as the detail, or a surrogate's class with the structure of its attributes.
Structure = tuple[tuple[str, Any, Any], ...]
FormatNames = tuple[str | None, ...]  # The fields of `Formats`, or nothing.
_FIXED = "fixed"
# torch.compile guards a function by its code, which closures share, and would run one closure's
# program for another. It does guard the attributes that it sees read, so each step gets its own.
_STAMP = "_snncore_stamp"


class _Signature(NamedTuple):
    states: tuple[str, ...]
    params: tuple[str, ...]
    defaults: dict[str, Any]


class _Traced:
    """What is known about one step. It must not refer to the step, which keys it weakly."""

    def __init__(self, step: Step) -> None:
        self.signature = _read_signature(step)
        self.programs: dict[Hashable, Program] = {}
        self.captured = CapturedValues(step)

    def program(
        self, step: Step, structure: Structure, record: tuple[str, ...], formats: FormatNames
    ) -> Program:
        if self.captured.have_changed(step):
            self.programs = {}
        program = self.programs.get((structure, record))
        if program is None:
            states, count = self.signature.states, len(value_names(structure))

            def assemble(values: Iterable[Any]) -> dict[str, Any]:
                return _assemble(structure, iter(values))

            program = trace(step, states, count, assemble, record)
            validate_trace(step, states, assemble, record, program)
            self.programs[structure, record] = program
        if not any(formats):
            return program
        if (program, formats) not in self.programs:
            self.programs[program, formats] = program.with_formats(Formats(*formats))
        return self.programs[program, formats]


_traced: weakref.WeakKeyDictionary[Step, _Traced] = weakref.WeakKeyDictionary()


def _lookup(step: Step) -> _Traced:
    try:
        return _traced[step]
    except KeyError:
        with contextlib.suppress(AttributeError):
            setattr(step, _STAMP, uuid.uuid4().hex)
        return _traced.setdefault(step, _Traced(step))
    except TypeError:  # It has no hash or no weak references.
        return _Traced(step)


@constant_under_compile
def state_names(step: Step) -> tuple[str, ...]:
    return _lookup(step).signature.states


@constant_under_compile
def param_names(step: Step) -> tuple[str, ...]:
    return _lookup(step).signature.params


@constant_under_compile
def _default(step: Step, name: str) -> Any:
    _, names, defaults = _lookup(step).signature
    if name not in defaults:
        raise ValueError(f"params lacks {name!r}: the step's parameters are {list(names)}")
    return defaults[name]


def captured_values(step: Step) -> CapturedValues:
    return _lookup(step).captured


def program_for(
    step: Step, structure: Structure, record: tuple[str, ...], formats: FormatNames = ()
) -> Program:
    return _lookup(step).program(step, structure, record, formats)


def text_for(
    step: Step, structure: Structure, record: tuple[str, ...], formats: FormatNames = ()
) -> str:
    return _constant_text(step, getattr(step, _STAMP, None), structure, record, formats)


@constant_under_compile
def _constant_text(step: Step, stamp: object, *arguments: Any) -> str:
    return program_for(step, *arguments).text


def _read_signature(step: Step) -> _Signature:
    if not callable(step):
        raise TypeError(f"step must be a function, but got {step!r:.80}")
    arguments = inspect.signature(step).parameters.values()
    keywords = [a for a in arguments if a.kind is a.KEYWORD_ONLY]
    positional = [a.name for a in arguments if a.kind <= a.POSITIONAL_OR_KEYWORD]
    has_default = any(a.default is not a.empty for a in arguments if a.name in positional[1:])
    if has_default or not positional or len(positional) + len(keywords) != len(arguments):
        raise TraceError(
            f"cannot trace the step {name_of(step)}{inspect.signature(step)}: name each argument, "
            "as in step(x, v, *, tau): the input, the states, then keyword-only parameters. "
            "Only those may have defaults: a state starts from `initial` or `state`."
        )
    defaults = {a.name: a.default for a in keywords if a.default is not a.empty}
    return _Signature(tuple(positional[1:]), tuple(a.name for a in keywords), defaults)


def complete_params(step: Step, params: Mapping[str, Any] | None) -> dict[str, Any]:
    """All of the step's parameters, in its own order."""
    names = param_names(step)
    given = as_mapping("params", params)
    check_names("params", given, "parameters", names)
    # torch.compile can look into a default, such as a surrogate, only where it finds it itself.
    given = {**(getattr(step, "__kwdefaults__", None) or {}), **given}
    return {name: given[name] if name in given else _default(step, name) for name in names}


def as_mapping(argument: str, given: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{argument} must map names to values, but got a {type(given).__name__}")
    return {} if given is None else given


def check_names(argument: str, given: Mapping[str, Any], kind: str, known: tuple[str, ...]) -> None:
    for name in given:
        if name not in known:
            raise ValueError(
                f"{argument} names {name!r}, but the step's {kind} are {list(known)}. States are "
                "its positional arguments after the input, and parameters its keyword-only ones."
            )


def split(params: Mapping[str, Any], values: list[Value], owner: str = "") -> Structure:
    """Return the structure of `params`, and append their run-time values to `values`."""
    structure: list[tuple[str, Any, Any]] = []
    for name, value in params.items():
        # Each call runs this, so the common cases come before the slower isinstance checks.
        if type(value) is float and value == value:
            values.append(value)
            structure.append((name, None, None))
        elif value is None or isinstance(value, (bool, str)):
            structure.append((name, _FIXED, value))
        elif isinstance(value, Surrogate):
            attributes = split(value._attributes(), values, f"{owner}{name}.")
            structure.append((name, type(value), attributes))
        elif isinstance(value, Tensor) or is_number(value):
            if owner and isinstance(value, Tensor) and value.requires_grad:
                raise no_gradient(owner + name)
            values.append(as_operand(owner + name, value))
            structure.append((name, None, None))
        elif owner and _is_hashable(value):
            structure.append((name, _FIXED, value))
        else:
            raise TypeError(
                f"{owner}{name} must be a number, a tensor, a Surrogate instance, a bool, a str or "
                f"None, but got {value!r:.80}"
            )
    return tuple(structure)


def _is_hashable(value: object) -> bool:
    return not isinstance(value, list | dict | set | torch.nn.Module) and isinstance(
        value, Hashable
    )


def value_names(structure: Structure) -> list[str]:
    names = []
    for name, kind, detail in structure:
        if kind is None:
            names.append(name)
        elif kind != _FIXED:
            names += [f"{name}.{inner}" for inner in value_names(detail)]
    return names


def operand_names(states: Iterable[str], structure: Structure) -> list[str]:
    return [f"state {name!r}" for name in states] + value_names(structure)


def _assemble(structure: Structure, values: Iterator[Any]) -> dict[str, Any]:
    params = {}
    for name, kind, detail in structure:
        if kind is None:
            params[name] = next(values)
        elif kind == _FIXED:
            params[name] = detail
        else:
            params[name] = kind._from_attributes(_assemble(detail, values))
    return params
