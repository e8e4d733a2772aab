"""`scan`: runs a step function over time, with no module."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from snncore._torch import outside_graphs
from snncore.backends.selection import check_preference
from snncore.frontend import binding
from snncore.frontend.precision import Precision, check_precision, formats_of
from snncore.program.fields import Operands, Results
from snncore.program.trace import Step
from snncore.runtime.call import Call, Options, TracedStep
from snncore.runtime.checks import check_input
from snncore.runtime.dispatch import run_once
from snncore.runtime.feedback import (
    FEEDBACK,
    Feedback,
    check_state_names,
    fed_inputs,
    feedback_taps,
    product_weight,
    with_feedback,
)
from snncore.runtime.feedback_history import history_of
from snncore.runtime.fx import function_as_node, has_proxy
from snncore.runtime.values import Value
from snncore.surrogate import _METHODS, _as_surrogate


class Result(NamedTuple):
    """What `scan` returns.

    Attributes:
        spikes: The output at every step, with the shape of the input.
        state: Each state after the last step, with the shape of one step.
        traces: Each recorded value at every step, with the shape of the input.

    Example:
        >>> spikes, state, traces = snncore.LIF().scan(torch.randn(4, 2), record=["v"])
        >>> state["v"].shape, traces["v"].shape
        (torch.Size([2]), torch.Size([4, 2]))
    """

    spikes: Tensor
    state: dict[str, Tensor]
    traces: dict[str, Tensor]


def scan(
    step: Step,
    x: Tensor | tuple[Tensor, ...],
    params: Mapping[str, Any] | None = None,
    state: Mapping[str, Value] | None = None,
    *,
    record: Iterable[str] = (),
    backend: str | None = None,
    precision: Precision | None = None,
    lengths: Tensor | None = None,
    recurrent: Tensor | None = None,
    into: str | Sequence[str] | None = None,
    taps: Tensor | None = None,
) -> Result:
    """Run `step` over the first axis of `x`, which is time.

    Args:
        step: `step(*inputs, *states, **params)`. It returns its output, then the new states, and
            then optionally a dict of named intermediates.
        x: The input `[T, ...]`, or a tuple of several.
        params: The step's keyword arguments.
        state: The states before the first step. Missing ones are 0.
        record: The states and intermediates to keep after each step.
        backend: A backend's name, or several in order of preference, separated by commas.
        precision: Number formats for a low-precision experiment.
        lengths: Each sample's steps. After those, its output and traces are 0 and its state stays.
        recurrent: A weight, for `x` of `[T, batch, size]`. Each step's input then also gets
            `output[t - 1] @ recurrent.T`, and the state `feedback` is the last output.
        into: The inputs that get that feedback, as in `Recurrent`.
        taps: The output passes a `Filter` with these `[K, ...]` taps before the weight. The state
            `feedback` is then the last K outputs, as `[batch, size, K]` with the oldest first.

    Returns:
        A `Result`, which is differentiable in `x`, `params`, `state`, `recurrent` and `taps`.

    Example:
        >>> def leaky(x, v, *, decay):
        ...     return decay * v + x, decay * v + x
        >>> snncore.scan(leaky, torch.ones(3, 1), {"decay": 0.5}).state["v"]
        tensor([1.7500])
    """
    if has_proxy(x):
        named = {"backend": backend, "precision": precision, "lengths": lengths, "into": into}
        positional = (step, x, params and dict(params), state and dict(state))
        named |= {"recurrent": recurrent, "taps": taps}
        return function_as_node(scan, *positional, record=record, **named)
    inputs = as_inputs(x)
    check_input(inputs[0] if inputs else x)
    check_precision(precision)
    if backend is not None:
        check_preference(backend, "backend")
    params = binding.complete_params(step, params)
    if [value for value in params.values() if isinstance(value, _METHODS)]:
        params = _with_surrogates(params)
    traced, values, _ = binding.bind(step, len(inputs), params, binding.record_names(record))
    names = traced.names.states
    known = names if recurrent is None else (*names, FEEDBACK)
    given = {} if state is None else binding.given_states(known, state)
    operands = Operands(inputs, lengths, [given.get(name, 0.0) for name in names], values)
    options = Options(final_state=True, backend=backend, formats=formats_of(precision))
    if recurrent is None:
        if into is not None or taps is not None:
            named_here = "taps is given" if into is None else f"into is {into!r:.80}"
            raise ValueError(f"{named_here}, but nothing is fed back. Pass recurrent=weight.")
        return name_results(traced, run_once(traced, operands, options))
    check_state_names(names)
    x, fed, history = inputs[0], fed_inputs(into, tuple(traced.names.inputs)), None
    feedback = Feedback(product_weight(recurrent, x, len(fed), False), fed)
    if taps is not None:
        feedback = Feedback(feedback.weight, fed, feedback_taps(taps, x, False))
        history = history_of(feedback, given, x, 0, backend)
        summed = history.added_to(inputs, traced.names.inputs)
        operands = Operands(summed, lengths, operands.states, values)
    call = with_feedback(Call(traced, operands, options), feedback, given.get(FEEDBACK, 0.0))
    results = run_once(*call)
    return name_results(call.step, results if history is None else history.ending(results, lengths))


@outside_graphs
def _with_surrogates(params: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _as_surrogate(value) for name, value in params.items()}


def as_inputs(x: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return x if isinstance(x, tuple) else (x,)


def name_results(step: TracedStep, results: Results[Tensor]) -> Result:
    states = dict(zip(step.names.states, results.states, strict=True))
    return Result(results.output, states, dict(zip(step.record, results.traces, strict=True)))
