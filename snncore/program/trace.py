"""Runs a step function on symbols, and explains where that fails."""

import concurrent.futures
import contextlib
import inspect
import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from snncore import _torch
from snncore.errors import TraceError
from snncore.program import text, variables
from snncore.program.fields import Results
from snncore.program.graph import Graph, StepGraph
from snncore.program.own_gradients import tracing_functions
from snncore.program.program import Program
from snncore.program.recorder import StepRecorder
from snncore.program.refusals import ASKS_FOR_DTYPE, UntraceableError
from snncore.program.symbol import Symbol

Step = Callable[..., Any]

_FOLDERS = tuple(
    os.path.dirname(path) + os.sep
    for path in (os.path.dirname(__file__), torch.__file__, concurrent.futures.__file__)
)
_LIBRARIES = (*_FOLDERS, contextlib.__file__)


class Traced(NamedTuple):
    program: Program
    graph: StepRecorder
    changes_states: bool  # Whether it changes them in place, and so needs copies of real ones.
    step: StepGraph  # The program's step, with the positions that its nodes have in `graph`.


def name_of(step: Step) -> str:
    return getattr(step, "__name__", type(step).__name__)


def read_returned(
    returned: Any, states: Sequence[str], record: Sequence[str]
) -> tuple[Results[Any], dict[str, Any]]:
    """What a step returned, and by name all that `record` could ask for."""
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    extras = values.pop() if values and isinstance(values[-1], Mapping) else {}
    if len(values) != 1 + len(states):
        raise UntraceableError(
            f"it returns {len(values)} value(s), but must return {1 + len(states)}: "
            f"{', '.join(('its output', *states))}. Each positional argument after the inputs is a "
            "state; parameters go after a `*`. For several inputs, give Neuron their number as "
            "inputs=, or give scan a tuple."
        )
    if repeated := [name for name in extras if name in states]:
        raise UntraceableError(f"its dict repeats the state {repeated[0]!r}. Use another name.")
    output, *new_states = values
    recordable = dict(zip(states, new_states, strict=True)) | extras
    traces = [recordable[name] for name in record if name in recordable]
    return Results(output, traces, new_states), recordable


@contextlib.contextmanager
def symbolic_run(graph: StepRecorder) -> Iterator[None]:
    """Sets torch up to run the user's code on symbols.

    A constant that it makes must be no fake tensor, and torch.jit's tracer would keep its frames.
    """
    with _torch.no_dispatch_modes(), _torch.no_jit_tracing(), tracing_functions():
        yield
    if graph.unused_dtypes:
        raise UntraceableError(ASKS_FOR_DTYPE)


def trace(
    step: Step,
    input_count: int,
    states: Sequence[str],
    param_count: int,
    make_keywords: Callable[[list[Symbol]], dict[str, Any]],
    record: Sequence[str],
) -> Traced:
    """Traces a step. `make_keywords` builds its keywords from a symbol for each parameter."""
    graph = StepRecorder()

    def symbols(names: Sequence[str]) -> list[Symbol]:
        return [Symbol(graph, graph.input(name)) for name in names]

    inputs = symbols(variables.input_names(input_count))
    current = symbols(variables.state_names(len(states)))
    params = symbols(variables.param_names(param_count))
    try:
        with symbolic_run(graph):
            returned = step(*inputs, *current, **make_keywords(params))
        if any(symbol.is_changed for symbol in (*inputs, *params)):
            raise UntraceableError(
                "it changes an input or a parameter in place. Write `x = x + y`, not `x += y`."
            )
        results, recordable = read_returned(returned, states, record)
        as_node = inputs[0].real
        for value in (results.output, *recordable.values()):
            as_node(value)
        nodes = results.refill(map(as_node, results.flat()))
    except Exception as error:
        raise explain_failure(step, error) from error
    for name in record:
        if name not in recordable:
            raise ValueError(
                f"record names {name!r}, but {name_of(step)} can record only {list(recordable)}. "
                "To record an intermediate, return it in a last, extra dict."
            )
    roots = (nodes.output, tuple(nodes.states), tuple(nodes.traces))
    traced = StepGraph(Graph(graph.nodes), param_count, *roots, input_count=input_count)
    changes_states = any(symbol.is_changed for symbol in current)
    return Traced(Program.load(text.dump(traced)), graph, changes_states, traced)


def explain_failure(step: Step, error: Exception) -> TraceError:
    reason = str(error)
    if "torch.device, not _Property" in reason:
        reason = (
            f"torch {torch.__version__} cannot take a traced tensor's device. Leave out device=, "
            "which a step never needs, or use torch 2.10 or later."
        )
    elif not isinstance(error, UntraceableError):
        reason = (
            f"{type(error).__name__}: {reason}\nWhile a step is traced, its inputs, states and "
            "numeric parameters are symbols, which take only elementwise torch operations. "
            "To clamp between a plain number and a parameter, write .clamp(min=0).clamp(max=top)."
        )
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    place, code = "", error.code if isinstance(error, UntraceableError) else None
    if own and not code:
        place = f'\n  File "{own[-1].filename}", line {own[-1].lineno}\n    {own[-1].line}'
    elif code := code or (step.__code__ if inspect.isfunction(step) else None):
        place = f'\n  File "{code.co_filename}", line {code.co_firstlineno}'
    return TraceError(f"cannot trace the step {name_of(step)}: {reason}{place}")
