"""Finds the program for a step and its parameters, and traces the step if there is none yet."""

import contextlib
import functools
import uuid
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from snncore._torch import constant_under_compile
from snncore.frontend.captured import CapturedValues
from snncore.frontend.signature import as_mapping, check_names, read_signature
from snncore.frontend.structure import Structure, assemble, split, value_names
from snncore.frontend.validation import validate_trace
from snncore.program.fields import Operands, Results
from snncore.program.program import Program
from snncore.program.trace import Step, name_of, read_returned, trace
from snncore.runtime.call import PythonStep, TracedStep
from snncore.runtime.values import Value, as_operand

# torch.compile guards a function by its code, which closures share, and would run one closure's
# program for another. It does guard attributes that it sees read, so each step gets a unique stamp.
_STAMP = "_snncore_stamp"


class _KnownStep:
    """What is known about one step. It must not refer to the step, which keys it weakly."""

    def __init__(self, step: Step) -> None:
        self.signature = read_signature(step)
        self.programs: dict[Hashable, Program] = {}
        self.captured = CapturedValues(step)


_known: weakref.WeakKeyDictionary[Step, _KnownStep] = weakref.WeakKeyDictionary()


def _lookup(step: Step) -> _KnownStep:
    try:
        return _known[step]
    except KeyError:
        with contextlib.suppress(AttributeError):
            setattr(step, _STAMP, uuid.uuid4().hex)
        return _known.setdefault(step, _KnownStep(step))
    except TypeError:  # The step is unhashable, or cannot be weakly referenced.
        return _KnownStep(step)


def bind(
    step: Step, input_count: int, params: Mapping[str, Any], record: tuple[str, ...]
) -> tuple[TracedStep, list[Value]]:
    """The traced step, and its run-time parameters. `params` is complete and in order."""
    values: list[Value] = []
    structure = split(params, values)
    states = state_names(step, input_count)
    names = Operands(input_names(step, input_count), None, states, value_names(structure))
    if is_compiling():
        text = _constant_text(step, getattr(step, _STAMP, None), input_count, structure, record)
        return TracedStep(text, None, names, record), values
    program = _program(step, input_count, structure, record)
    in_python = _in_python(step, states, structure, record)
    return TracedStep(program.text, program, names, record, in_python), values


@constant_under_compile
def _constant_text(step: Step, stamp: object, *arguments: Any) -> str:
    return _program(step, *arguments).text


def _program(
    step: Step, input_count: int, structure: Structure, record: tuple[str, ...]
) -> Program:
    known, key = _lookup(step), (input_count, structure, record)
    if known.captured.have_changed(step):
        known.programs = {}
    program = known.programs.get(key)
    if program is None:
        states, count = state_names(step, input_count), len(value_names(structure))
        keywords = functools.partial(assemble, structure)
        program = trace(step, input_count, states, count, keywords, record)
        validate_trace(step, _in_python(step, states, structure, record), program)
        known.programs[key] = program
    return program


def _in_python(
    step: Step, state_names: Sequence[str], structure: Structure, record: Sequence[str]
) -> PythonStep:
    def advance(
        inputs: Sequence[Tensor], states: Sequence[Tensor], params: Sequence[Tensor]
    ) -> Results[Tensor]:
        returned = step(*inputs, *states, **assemble(structure, params))
        return read_returned(returned, state_names, record)[0]

    return advance


@constant_under_compile
def _positional(step: Step) -> tuple[str, ...]:
    return _lookup(step).signature.positional


def input_names(step: Step, input_count: int) -> tuple[str, ...]:
    return _positional(step)[:input_count]


def state_names(step: Step, input_count: int) -> tuple[str, ...]:
    positional = _positional(step)
    if not 1 <= input_count <= len(positional):
        raise ValueError(
            f"{name_of(step)}({', '.join(positional)}) can take from 1 to {len(positional)} "
            f"input(s), but is given {input_count}. Name each input among its positional "
            "arguments, before the states."
        )
    return positional[input_count:]


@constant_under_compile
def param_names(step: Step) -> tuple[str, ...]:
    return _lookup(step).signature.params


@constant_under_compile
def _default(step: Step, name: str) -> Any:
    signature = _lookup(step).signature
    if name not in signature.defaults:
        raise ValueError(
            f"params lacks {name!r}: the step's parameters are {list(signature.params)}"
        )
    return signature.defaults[name]


def captured_values(step: Step) -> CapturedValues:
    return _lookup(step).captured


def complete_params(step: Step, params: Mapping[str, Any] | None) -> dict[str, Any]:
    """All of the step's parameters, in its own order."""
    names = param_names(step)
    given = as_mapping("params", params)
    check_names("params", given, "parameters", names)
    # torch.compile can look into a default, such as a surrogate, only where it finds it itself.
    given = {**(getattr(step, "__kwdefaults__", None) or {}), **given}
    return {name: given[name] if name in given else _default(step, name) for name in names}


def given_states(names: Iterable[str], given: Mapping[str, Value] | None) -> dict[str, Value]:
    """The argument `state`, checked."""
    given = as_mapping("state", given)
    check_names("state", given, "states", tuple(names))
    return {name: as_operand(f"state {name!r}", value) for name, value in given.items()}


def record_names(record: Iterable[str]) -> tuple[str, ...]:
    """The argument `record`, checked."""
    if isinstance(record, str):
        return (record,)
    if not isinstance(record, (tuple, Iterable)):
        raise TypeError(f"record must be a list of names, such as ['v'], but got {record!r:.80}")
    return tuple(dict.fromkeys(record))
