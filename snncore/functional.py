"""`scan`, and the road that every call takes to its backend."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends import selection
from snncore.backends.contract import Request
from snncore.backends.reference import ReferenceBackend
from snncore.frontend import binding
from snncore.frontend.precision import Precision, check_precision, format_names
from snncore.memory import origin
from snncore.program.graph import Formats
from snncore.program.program import Program
from snncore.program.trace import Step
from snncore.runtime.autograd import BoundKernel, needs_gradient
from snncore.runtime.checks import check_input, check_operand, fits
from snncore.runtime.launch_spec import Call
from snncore.runtime.loop import scan_emulated, scan_in_python
from snncore.runtime.normalization import Normalization, NormKernel, NotFused, unfused_reason
from snncore.runtime.ops import scan_forward
from snncore.runtime.passes import PLAIN_TYPES
from snncore.runtime.values import Value, as_operand


class Result(NamedTuple):
    """The output at every step, each state after the last step, and what was recorded."""

    spikes: Tensor
    state: dict[str, Tensor]
    traces: dict[str, Tensor]


def scan(
    step: Step,
    x: Tensor,
    params: Mapping[str, Any] | None = None,
    state: Mapping[str, Value] | None = None,
    *,
    record: Iterable[str] = (),
    backend: str | None = None,
    precision: Precision | None = None,
) -> Result:
    """Run `step` over the first axis of `x`, which is time.

    `step(x, *states, **params)` returns its output, then the new states, then optionally a dict of
    named intermediates. `state` gives the states before the first step (missing ones are 0).
    `record` names the states and intermediates to keep after each step, as `traces`.
    The result is differentiable in `x`, `params` and `state`.
    """
    check_input(x)
    check_precision(precision)
    if backend is not None:
        selection.check_preference(backend, "backend")
    params = binding.complete_params(step, params)
    state = override_state(dict.fromkeys(binding.state_names(step), 0.0), state)
    return run(step, x, params, state, record_names(record), backend, precision, final_state=True)


def override_state(state: dict[str, Value], given: Mapping[str, Value] | None) -> dict[str, Value]:
    if given is None:
        return state
    binding.check_names("state", binding.as_mapping("state", given), "states", tuple(state))
    return state | {name: as_operand(f"state {name!r}", value) for name, value in given.items()}


def is_exporting() -> bool:
    # Inside torch.compile, torch 2.11 always claims to be exporting.
    return not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting()


def record_names(record: Iterable[str]) -> tuple[str, ...]:
    if isinstance(record, str):
        return (record,)
    if not isinstance(record, (tuple, Iterable)):
        raise TypeError(f"record must be a list of names, such as ['v'], but got {record!r:.80}")
    return tuple(dict.fromkeys(record))


def name_results(results: Sequence[Tensor], record: Sequence[str], states: Iterable[str]) -> Result:
    traces = dict(zip(record, results[1:], strict=False))
    return Result(results[0], dict(zip(states, results[1 + len(record) :], strict=False)), traces)


class Operands(NamedTuple):
    """A call's tensors, kinds and numbers as `Call` has them, and its `values` in order."""

    tensors: list[Tensor]
    kinds: str
    numbers: list[float]
    values: Sequence[Value]


def sort_operands(
    x: Tensor, values: Sequence[Value], names: Callable[[], Sequence[str]]
) -> Operands:
    """It checks each tensor against `x`, and asks for `names` only to explain a misfit."""
    tensors, kinds, numbers = [x], "", []
    for operand in values:
        if isinstance(operand, float):
            kinds += "n"
            numbers.append(operand)
            continue
        if not fits(operand, x):
            check_operand(names()[len(kinds)], operand, x)
        kinds += "t"
        tensors.append(operand)
    return Operands(tensors, kinds, numbers, values)


def run(
    step: Step,
    x: Tensor,
    params: Mapping[str, Any],
    state: Mapping[str, Value],
    record: tuple[str, ...],
    backend: str | None,
    precision: Precision | None,
    *,
    final_state: bool,
    on_route: Callable[[BoundKernel], None] | None = None,
    norm: Normalization | None = None,
) -> Result:
    """`x` is checked, and `params` and `state` are complete and in the step's order.

    `on_route` is told if the call goes straight to a kernel. With a `norm`, which the kernel
    applies to `x`, a call that does not raises `NotFused`.
    """
    if x.dim() == 1:  # A lone neuron gets an axis, so that a parameter of shape [1] fits it.
        spikes, *named = run(
            step, x[:, None], params, state, record, backend, precision, final_state=final_state
        )
        return Result(spikes[:, 0], *({k: v[..., 0] for k, v in group.items()} for group in named))
    values = list(state.values())
    structure = binding.split(params, values)
    operands = sort_operands(x, values, lambda: binding.operand_names(state, structure))
    names = format_names(precision, x.dtype)
    if torch.compiler.is_compiling():
        text = binding.text_for(step, structure, record, names)
        return name_results(run_op(text, operands, backend, final_state), record, state)
    program = binding.program_for(step, structure, record, names)
    in_python = functools.partial(scan_in_python, step, x, params, state, record, final_state)
    results = run_program(
        program,
        operands,
        backend,
        final_state,
        in_python=in_python,
        on_route=on_route,
        norm=norm,
        has_precision=precision is not None,
    )
    return name_results(results, record, state)


def run_op(
    text: str, operands: Operands, backend: str | None, final_state: bool
) -> Sequence[Tensor]:
    # Export would tie T to the count of checkpoints. Backward then makes them itself.
    training = needs_gradient(operands.tensors) and not is_exporting()
    backend = selection.preference_in_code(backend)
    tensors, kinds, numbers, _ = operands
    results: Sequence[Tensor] = scan_forward(
        text, tensors, kinds, numbers, backend, final_state, training
    )
    return results


def run_program(
    program: Program,
    operands: Operands,
    backend: str | None,
    final_state: bool,
    *,
    in_python: Callable[[Formats], Sequence[Tensor]] | None = None,
    on_route: Callable[[BoundKernel], None] | None = None,
    norm: Normalization | None = None,
    has_precision: bool = False,
) -> Sequence[Tensor]:
    """The eager part of `run`. The reference calls `in_python`, or else follows the graph."""
    tensors, kinds, numbers, values = operands
    x, preference, formats = tensors[0], selection.Preference.current(backend), program.step.formats
    chosen = selection.choose(preference, Request(x.device, x.dtype, program.operations))
    if norm is not None:
        if _is_watched(tensors) or unfused_reason(chosen, x.dtype, has_precision):
            raise NotFused
        tensors = [*tensors, *norm.vectors]
    if type(chosen) is ReferenceBackend:
        if in_python is None or formats.forward or formats.backward:
            results = scan_emulated(program.step, x, values, final_state)
        else:
            results = in_python(formats)
    elif _is_watched(tensors):
        results = run_op(program.text, operands, backend, final_state)
    else:
        make = functools.partial(NormKernel, norm=norm) if norm else BoundKernel
        route = make(Call(program, preference, kinds, numbers, x.dtype), tensors, final_state)
        if on_route:
            on_route(route)
        return route.run(tensors)
    if program.is_binary and origin.tracking():
        origin.mark(results[0])
    return results


def _is_watched(tensors: Sequence[Tensor]) -> bool:
    """Whether a tracer, a dispatch mode or a tensor subclass needs to see the call as an op."""
    is_traced = _torch.is_tracing() or _torch.dispatch_mode_count() > 0
    return is_traced or not PLAIN_TYPES.issuperset(map(type, tensors))


def explain_call(program: Program, x: Tensor, backend: str | None) -> selection.Choice:
    preference = selection.Preference.current(backend)
    return selection.explain_request(preference, Request(x.device, x.dtype, program.operations))
