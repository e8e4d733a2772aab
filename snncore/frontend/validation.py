"""Runs a newly traced step once on real tensors, to catch what symbols cannot show.

A step that tests a value's type or brings its own autograd.Function traces without complaint, and
its kernels would then compute something else.
"""

import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.frontend.guards import Guards
from snncore.program.program import Program
from snncore.program.symbol import UntraceableError
from snncore.program.trace import OWN_GRADIENT, Step, explain_failure
from snncore.runtime.call import Options, PythonStep, TracedStep, Values
from snncore.runtime.dispatch import run_once
from snncore.runtime.loop import scan_in_python

_NEURONS = 16


def validate_trace(step: Step, in_python: PythonStep, program: Program, guards: Guards) -> None:
    def compare() -> None:
        generator = torch.Generator().manual_seed(0)

        def draw(count: int, low: float, high: float) -> Tensor:
            values = torch.empty(count, _NEURONS, dtype=torch.float64, device="cpu")
            return values.uniform_(low, high, generator=generator)

        graph = program.step
        inputs, states = draw(graph.input_count, -1, 3), draw(len(graph.states), -1, 2)
        params = draw(graph.param_count, 1.1, 1.9)  # Within every built-in limit.
        # `inside_op` makes the reference backend run the traced plan, not the Python step.
        options = Options(final_state=True, backend="reference", inside_op=True)
        named = TracedStep(program.text, program, graph.operands, graph.trace_names)
        operands = Values(inputs.split(1), None, [*states], [*params])
        traced = run_once(named, operands, options).flat()

        operands = Values(
            inputs.requires_grad_().split(1), None, [*states.requires_grad_()], [*params]
        )
        real = scan_in_python(in_python, operands, final_state=True).flat()
        if has_foreign_function([result.grad_fn for result in real], ("snncore.",)):
            raise UntraceableError(OWN_GRADIENT)
        if not all(torch.allclose(a, b, equal_nan=True) for a, b in zip(traced, real, strict=True)):
            if not guards.unwatched:
                raise UntraceableError(
                    "it gives other results on tensors than on symbols. It must not test a "
                    "value's type (torch.is_tensor, isinstance)."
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


def has_foreign_function(pending: list[Any], known: tuple[str, ...]) -> bool:
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if any(not f.__module__.startswith(known) for f in _torch.functions_behind(node)):
                return True
            pending += [earlier for earlier, _ in node.next_functions]
    return False
