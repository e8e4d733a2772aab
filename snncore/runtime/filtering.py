"""Runs a filter over time. It is an ordinary program, so every backend has its kernels."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from snncore import _torch
from snncore.backends.contract import arithmetic_dtype
from snncore.program import text, variables
from snncore.program.fields import Operands, Results
from snncore.program.filters import filter_step
from snncore.program.program import Program
from snncore.runtime.call import Options, TracedStep, Values
from snncore.runtime.history import after_history, without_padding

Run = Callable[[TracedStep, Values, Options], Results[Tensor]]
# Backward holds three registers for each tap. A longer filter runs in several kernels.
_TAPS_IN_A_KERNEL = 32


def filtered_by(
    run: Run,
    x: Tensor,
    taps: Tensor,
    history: Tensor | None,
    lengths: Tensor | None,
    backend: str | None,
) -> Tensor:
    """`y[t] = sum(taps[k] * x[t - k])`. `history` has the `len(taps) - 1` steps before `x`.

    `run` is `dispatch.run_once`. It is passed in, since a recurrent call's backward filters too.
    """
    each = taps.unbind()
    if history is None and len(each) <= _TAPS_IN_A_KERNEL:
        return _run(run, x, each, lengths, backend)
    reach, steps, parts = len(each) - 1, x.shape[0], []
    whole = after_history(history, without_padding(x, lengths), reach)
    whole = whole.to(arithmetic_dtype(x.dtype))  # The sum is rounded only once.
    for first in range(0, len(each), _TAPS_IN_A_KERNEL):
        some = each[first : first + _TAPS_IN_A_KERNEL]
        lead, end = len(some) - 1, reach - first
        parts.append(_run(run, whole[end - lead : end + steps], some, None, backend)[lead:])
    return without_padding(sum(parts[1:], parts[0]), lengths).to(x.dtype)


def _run(
    run: Run, x: Tensor, taps: tuple[Tensor, ...], lengths: Tensor | None, backend: str | None
) -> Tensor:
    count = len(taps)
    program = None if is_compiling() else _program(count)
    names = Operands((variables.FIRST_INPUT,), None, ("pending",) * (count - 1), ("taps",) * count)
    step = TracedStep(_text(count), program, names, ())
    operands: Any = Operands((x,), lengths, [0.0] * (count - 1), list(taps))
    return run(step, operands, Options(False, backend)).output


@functools.cache
def _program(taps: int) -> Program:
    return Program.load(text.dump(filter_step(taps)), has_owner=True)


@_torch.constant_under_compile
def _text(taps: int) -> str:
    return _program(taps).text
