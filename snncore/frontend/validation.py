"""Runs a newly traced step once on real tensors, to catch what symbols cannot show.

A step that tests a value's type traces without complaint, and its kernels would then compute
something else. The trace of an autograd.Function must also give that Function's gradients.
"""

import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from snncore import _torch
from snncore.frontend.fixed_draws import fixed_draws
from snncore.frontend.guards.checks import Guards
from snncore.program.refusals import UntraceableError
from snncore.program.trace import Step, Traced, explain_failure
from snncore.runtime.autograd import nodes_behind
from snncore.runtime.call import PythonStep, Values
from snncore.runtime.emulation import emulated_step
from snncore.runtime.loop import scan_in_python

NEURONS = 16
# Absolute tolerances, for float64 code and for code that may pass through float32.
_FLOAT64, _FLOAT32 = 1e-8, 1e-6


class Samples:
    """Random float64 tensors, the same at each validation."""

    def __init__(self, tolerance: float = _FLOAT32) -> None:
        self._generator, self._tolerance = torch.Generator().manual_seed(0), tolerance

    def draw(self, shape: Sequence[int], low: float, high: float) -> Tensor:
        values = torch.empty(tuple(shape), dtype=torch.float64, device="cpu")
        return values.uniform_(low, high, generator=self._generator)

    def agree(
        self, traced: Sequence[Tensor], real: Sequence[Tensor], leaves: Sequence[Tensor]
    ) -> bool:
        """Whether the results agree, and so do their gradients by `leaves`."""
        if not _are_close(traced, real, self._tolerance):
            return False
        if not leaves or not torch.is_grad_enabled():
            return True
        weights = [self.draw(result.shape, -1, 1) for result in traced]

        def gradients(results: Sequence[Tensor]) -> Sequence[Tensor]:
            loss = 0 * leaves[0].sum()  # A step may pass no gradient at all.
            for result, weight in zip(results, weights, strict=True):
                loss = loss + (result * weight).sum()
            return torch.autograd.grad(loss, leaves, materialize_grads=True)

        # A steep surrogate makes large terms that cancel, so the largest sets the rounding.
        ours, theirs = gradients(traced), gradients(real)
        sizes = torch.cat([each.flatten() for each in theirs]).nan_to_num(0, 0, 0).abs()
        return _are_close(ours, theirs, _FLOAT32 * (1 + sizes.max().item()))


def _are_close(ours: Sequence[Tensor], theirs: Sequence[Tensor], tolerance: float) -> bool:
    return all(
        a.shape == b.shape and torch.allclose(a, b.double(), 1e-5, tolerance, equal_nan=True)
        for a, b in zip(ours, theirs, strict=True)
    )


def validate_trace(step: Step, in_python: PythonStep, traced: Traced, guards: Guards) -> None:
    graph = traced.program.step

    def compare() -> None:
        with fixed_draws(graph, NEURONS) as shape:
            compare_in(shape)

    def compare_in(shape: list[int]) -> None:
        samples = Samples(_FLOAT32 if "single" in traced.program.operations else _FLOAT64)
        inputs = samples.draw([graph.input_count, *shape], -1, 3).requires_grad_()
        states = samples.draw([len(graph.states), *shape], -1, 2).requires_grad_()
        # This range is within the limits of every built-in neuron's parameters.
        params = samples.draw([graph.param_count, NEURONS], 1.1, 1.9)
        leaves = [inputs, states, params.requires_grad_()] if traced.graph.functions else []
        ours, real = (
            scan_in_python(each, Values(inputs.split(1), None, [*states], [*params]), True).flat()
            for each in (emulated_step(graph), in_python)
        )
        refuse_untraced_functions(real, traced.graph.functions.__contains__)
        if not samples.agree(ours, real, leaves):
            if not guards.unwatched:
                raise UntraceableError(
                    "it gives other results or gradients on tensors than on symbols. It must not "
                    "test a value's type (torch.is_tensor, isinstance)."
                )
            guards.impure = f"it reads {guards.unwatched}, and two runs of it disagree."

    run_isolated(step, compare, grad_mode_for(guards))


def grad_mode_for(guards: Guards) -> bool:
    """The grad mode to validate in. It is on, unless the step may have asked for it."""
    return torch.is_grad_enabled() or (guards.grad_mode is None and not guards.unwatched)


def run_isolated(step: Step, check: Callable[[], None], grad_mode: bool = True) -> None:
    """Runs `check` on a new thread, to escape no_grad, fake tensors and saved-tensor hooks."""

    def run() -> None:
        with torch.set_grad_enabled(grad_mode):
            check()

    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(contextvars.copy_context().run, run).exception()
    if isinstance(error, Exception):
        raise explain_failure(step, error) from error


def refuse_untraced_functions(results: Sequence[Tensor], is_traced: Callable[[type], bool]) -> None:
    """Raises if an autograd.Function is behind the results that the trace does not stand for."""
    for node in nodes_behind(results):
        for function in _torch.functions_behind(node):
            if not (function.__module__.startswith("snncore.") or is_traced(function)):
                raise UntraceableError(
                    f"it runs the autograd.Function {function.__name__} on tensors, but did "
                    "not when traced. Subclass snncore.Surrogate instead."
                )
