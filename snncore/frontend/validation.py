"""Runs a newly traced step once on real tensors, to catch what symbols cannot show.

A step that tests a value's type, draws a random number or brings its own autograd.Function traces
without complaint, and its kernels would then compute something else.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.selection import Preference
from snncore.program.program import Program
from snncore.program.symbol import UntraceableError
from snncore.program.trace import OWN_GRADIENT, Step, explain_failure
from snncore.runtime.launch_spec import Call
from snncore.runtime.loop import scan_in_python
from snncore.runtime.passes import run_forward

_NEURONS = 16


def validate_trace(
    step: Step,
    states: Sequence[str],
    make_keywords: Callable[[Iterable[Tensor]], dict[str, Any]],
    record: Sequence[str],
    program: Program,
) -> None:
    def compare() -> None:
        generator = torch.Generator().manual_seed(0)

        def draw(count: int, low: float, high: float) -> Tensor:
            values = torch.empty(count, _NEURONS, dtype=torch.float64, device="cpu")
            return values.uniform_(low, high, generator=generator)

        x, initial = draw(1, -1, 3), draw(len(states), -1, 2)
        params = draw(program.step.param_count, 1.1, 1.9)  # Within every built-in limit.
        kinds = "t" * len(program.step.operands)
        call = Call(program, Preference("reference", "backend"), kinds, (), x.dtype)
        traced, *_ = run_forward(call, [x, *initial, *params], final_state=True, training=False)

        start = dict(zip(states, initial.requires_grad_(), strict=True))
        real = scan_in_python(step, x.requires_grad_(), make_keywords(params), start, record, True)
        if has_foreign_function([result.grad_fn for result in real], ("snncore.",)):
            raise UntraceableError(OWN_GRADIENT)
        if not all(torch.allclose(a, b, equal_nan=True) for a, b in zip(traced, real, strict=True)):
            raise UntraceableError(
                "it gives other results on tensors than on symbols. It must not test a value's "
                "type (torch.is_tensor, isinstance), draw random numbers, or count its calls."
            )

    run_isolated(step, compare)


def run_isolated(step: Step, check: Callable[[], None]) -> None:
    """A new thread is free of the caller's modes: no_grad, fake tensors, saved-tensor hooks."""
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(check).exception()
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
