"""Runs a module's own step on a few real tensors, and compares its trace with that."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore.compat.libraries import is_spikingjelly
from snncore.compat.methods.assumptions import STORES, lookup
from snncore.compat.methods.lazy_state import LazyState
from snncore.compat.methods.stand_in import is_bound_to
from snncore.compat.methods.trace import Trace
from snncore.frontend.fixed_draws import fixed_draws
from snncore.frontend.validation import NEURONS, Samples, refuse_untraced_functions
from snncore.nn.layer import COMPANION, companion_of
from snncore.program.refusals import UntraceableError
from snncore.runtime.call import Values
from snncore.runtime.emulation import emulated_step
from snncore.runtime.loop import scan_in_python

_STEPS = 3


def shallow_copy(module: Any) -> Any:
    """Copies the module, so that assigning an attribute leaves the original as it is."""
    cls: Any = type(module)
    copy = cls.__new__(cls)
    is_converted = COMPANION in vars(module)
    attributes = companion_of(module)._plain_attributes() if is_converted else vars(module)
    for name, value in attributes.items():
        if isinstance(value, types.MethodType) and is_bound_to(value, module):
            value = types.MethodType(value.__func__, copy)
        vars(copy)[name] = dict(value) if name in (*STORES, "_memories_rv") else value
    return copy


def _put(module: Any, path: str, value: Any) -> None:
    """Sets the attribute at `path` without `nn.Module`'s checks, copying objects on the way."""
    name, _, below = path.partition(".")
    if below:
        _put(child := shallow_copy(getattr(module, name)), below, value)
        value = child
    stores = (vars(module).get(store, ()) for store in STORES)
    next((store for store in stores if name in store), vars(module))[name] = value


def with_tensors_at(module: Any, paths: Sequence[str]) -> Any:
    """Copies the module, with a tensor in the place of each of those numbers."""
    copy = shallow_copy(module)
    for path in paths:
        _put(copy, path, torch.tensor(lookup(module, path), dtype=torch.float64, device="cpu"))
    return copy


def _results_of(trace: Trace, x: Tensor, states: Sequence[Any], params: Sequence[Any]) -> Any:
    """Runs the trace in Python. Returns its output, and then its final states."""
    step, numbers = trace.program("cpu", ())
    assert step.program is not None
    operands = Values([x], None, states, [*params, *numbers])
    return scan_in_python(emulated_step(step.program.step), operands, final_state=True).flat()


def compare_traces(trace: Trace, lifted: Trace, module: Any) -> None:
    """Raises unless `lifted`, a trace of `with_tensors_at(module)`, equals the module's own."""
    with fixed_draws(trace.step, NEURONS) as shape:
        _compare_traces(trace, lifted, module, shape)


def _compare_traces(trace: Trace, lifted: Trace, module: Any, shape: list[int]) -> None:
    draw = Samples().draw
    x, start = draw([_STEPS, *shape], -1, 3).requires_grad_(), draw([NEURONS], 0, 1)
    found = []
    for each in (trace, lifted):
        params = [lookup(module, path) for path in each.params]
        params = [start + 0.3 if isinstance(param, Tensor) else param for param in params]
        results = _results_of(each, x, [start] * len(each.states), params)
        loss = sum((result.sin().sum() for result in results), 0 * x.sum())
        found.append(
            torch.cat([each.flatten() for each in (*results, *torch.autograd.grad(loss, x))])
        )
    if trace.states != lifted.states or not torch.allclose(found[0], found[1], 1e-9, 1e-9, True):
        raise UntraceableError("it treats a number and a tensor differently.")


def compare(trace: Trace, module: Any, take_step: Callable[[Any, Tensor], Tensor]) -> None:
    """Raises unless the trace and `take_step` give the same results and gradients on random data.

    A state that is not a tensor keeps its starting value, since code often treats that specially.
    """
    with fixed_draws(trace.step, NEURONS) as shape:
        _compare(trace, module, take_step, shape)


def _compare(
    trace: Trace, module: Any, take_step: Callable[[Any, Tensor], Tensor], shape: list[int]
) -> None:
    samples = Samples()
    draw = samples.draw
    x, real, operands = draw([_STEPS, *shape], -1, 3).requires_grad_(), shallow_copy(module), []
    for name in trace.states:
        start = getattr(module, "_memories", {}).get(name, ...)
        start = getattr(module, name, None) if start is ... else start
        if isinstance(start, Tensor | LazyState):
            _put(real, name, (start := draw(shape, -1, 2)).clone())
        operands.append(start if isinstance(start, Tensor) else float(start or 0))
    params = [draw([NEURONS] * bool(lookup(module, path).dim()), 0.3, 0.9) for path in trace.params]
    for path, param in zip(trace.params, params, strict=True):
        _put(real, path, param.requires_grad_())

    traced = _results_of(trace, x, operands, params)
    expected = [torch.stack([take_step(real, current) for current in x.unbind()])]
    for name in trace.states:
        if not isinstance(state := getattr(real, name), Tensor):
            raise UntraceableError(f"it assigns self.{name}, which is not a tensor.")
        expected.append(state)
    refuse_untraced_functions(expected, lambda f: f in trace.functions or _is_substituted(f))
    if not samples.agree(traced, expected, [x, *params]):
        raise UntraceableError(
            "it gives other results or gradients on tensors than traced. It may count its calls, "
            "start a state at other than its reset value, test a value's type, or use a surrogate "
            "of the library's that has been patched."
        )


def _is_substituted(function: type) -> bool:
    """Whether the trace may have our version of it, which comparing gradients checks."""
    return function.__module__ == "snntorch.surrogate" or is_spikingjelly(function, "surrogate")
