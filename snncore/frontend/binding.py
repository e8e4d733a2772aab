"""Binds a step to its parameters: splits them, and finds the program for their structure."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch.compiler import is_compiling, is_dynamo_compiling

from snncore._torch import constant_under_compile, outside_graphs
from snncore.errors import TraceError
from snncore.frontend import traces
from snncore.frontend.signature import as_mapping, check_names
from snncore.frontend.structure import Structure, split, value_names
from snncore.program.fields import Operands
from snncore.program.trace import Step, name_of
from snncore.runtime.call import TracedStep
from snncore.runtime.values import Value, as_operand, is_number


class Binding(NamedTuple):
    step: TracedStep
    values: list[Value]  # The run-time parameters.
    # Whether `step` still stands for the function. None if nothing can change that.
    holds: Callable[[], bool] | None = None


def bind(
    step: Step, input_count: int, params: Mapping[str, Any], record: tuple[str, ...]
) -> Binding:
    """Finds the step's program and its run-time values. `params` is complete and in order."""
    values: list[Value] = []
    structure = split(params, values, literals=traces.literals_of(step))
    states = state_names(step, input_count)
    names = Operands(input_names(step, input_count), None, states, value_names(structure))
    if is_compiling():
        if _learns_literals(step, input_count, structure, record, _numbers_in(params)):
            return bind(step, input_count, params, record)
        in_python = traces.in_python(step, states, structure, record, changes_states=True)
        stamp = getattr(step, traces.STAMP, None)
        found = _guarded_text(step, stamp, is_dynamo_compiling(), input_count, structure, record)
        text, loop_reason = found or _current_text(step, input_count, structure, record)
        return Binding(TracedStep(text, None, names, record, in_python, loop_reason), values)
    try:
        trace = traces.current(step, input_count, structure, record)
    except TraceError as error:
        if not traces.learn_literals(step, error, structure, _numbers_in(params)):
            raise
        return bind(step, input_count, params, record)
    program, reason = trace.program, trace.guards.impure
    in_python = traces.in_python(step, states, structure, record, trace.changes_states)
    traced = TracedStep(
        program.text,
        program,
        names,
        record,
        in_python,
        reason,
        trace.before_backward,
        trace.rederive,
    )
    return Binding(traced, values, trace.test_for(step, structure))


def _numbers_in(params: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple([name for name, value in params.items() if is_number(value)])


@constant_under_compile
def _learns_literals(
    step: Step, input_count: int, structure: Structure, record: Any, numbers: tuple[str, ...]
) -> bool:
    try:
        traces.current(step, input_count, structure, record)
    except TraceError as error:
        return traces.learn_literals(step, error, structure, numbers)
    return False


@constant_under_compile
def _guarded_text(
    step: Step, stamp: object, needs_guards: bool, *arguments: Any
) -> tuple[str, str | None] | None:
    """The program's text, and any reason to loop. None if torch.compile cannot guard them."""
    trace = traces.current(step, *arguments)
    is_guarded = not needs_guards or trace.guard_compiled_code(step, arguments[1])
    return (trace.program.text, trace.guards.impure) if is_guarded else None


@outside_graphs
def _current_text(step: Step, *arguments: Any) -> tuple[str, str | None]:
    trace = traces.current(step, *arguments)
    return trace.program.text, trace.guards.impure


@constant_under_compile
def _positional(step: Step) -> tuple[str, ...]:
    return traces.signature_of(step).positional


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
    traces.forget_if_edited(step)
    return traces.signature_of(step).params


@constant_under_compile
def _default(step: Step, name: str) -> Any:
    signature = traces.signature_of(step)
    if name not in signature.defaults:
        raise ValueError(
            f"params lacks {name!r}: the step's parameters are {list(signature.params)}"
        )
    return signature.defaults[name]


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
