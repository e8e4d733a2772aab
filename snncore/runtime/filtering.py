"""Runs a filter over time. It is an ordinary program, so every backend has its kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from snncore import _torch
from snncore.backends.contract import arithmetic_dtype
from snncore.backends.selection import Preference
from snncore.program import text, variables
from snncore.program.fields import Operands, Results
from snncore.program.filters import filter_step
from snncore.program.program import Program
from snncore.runtime.call import Options, TracedStep, Values
from snncore.runtime.call_cache import PLAIN_TYPES
from snncore.runtime.history import after_history, without_padding
from snncore.runtime.launch_spec import Variant
from snncore.runtime.passes import run_backward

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


def taps_gradient(x: Tensor, taps: Tensor, incoming: Tensor, backend: str | None) -> Tensor:
    """The gradient of a filter's taps, for a backward pass that cannot run autograd itself."""
    each, found = taps.unbind(), list[Tensor]()
    for first in range(0, len(each), _TAPS_IN_A_KERNEL):
        some = each[first : first + _TAPS_IN_A_KERNEL]
        if first < x.shape[0]:
            found += _backward(x[: x.shape[0] - first], some, incoming[first:], backend)
        else:
            found += map(torch.zeros_like, some)
    return torch.stack(found)


def _backward(
    x: Tensor, taps: tuple[Tensor, ...], incoming: Tensor, backend: str | None
) -> Sequence[Tensor]:
    program, zeros = _program(len(taps)), [0.0] * (len(taps) - 1)
    if _torch.dispatch_mode_count() or type(incoming) not in PLAIN_TYPES:
        kinds, wanted = "n" * len(zeros) + "t" * len(taps), [False, *[True] * len(taps)]
        given = (program.text, [x, *taps], kinds, zeros, backend, [incoming], wanted)
        return list(torch.ops.snncore.scan_backward.default(*given))
    operands: Any = Operands((x,), None, zeros, taps)
    variant = Variant(program, Preference.resolve(backend), x.dtype)
    return run_backward(variant, operands, (), [incoming], program.step.params)[1:]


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
