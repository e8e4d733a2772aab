"""Describes a pass as a job, with the way from a call's values to its kernel's arguments."""

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from snncore.backends.contract import Bits, Job, Number, Series, Spread, arithmetic_dtype
from snncore.backends.formats import Dtypes, kept_dtype
from snncore.backends.layout import Layout
from snncore.backends.selection import Preference
from snncore.program.lower import Target
from snncore.program.plan import CHUNK, Plan
from snncore.program.program import Program

# "each" has a value for each neuron, and "sum" has partial sums over all of them.
# "folded" has partial sums as `[rows, length, repeat]`, for a tensor that is spread like that.
_Kind = Literal["series", "checkpoint", "bits", "each", "sum", "folded"]
# Folding leaves enough neurons side by side to fill a GPU. More folds than these would save little
# traffic, and leave the last blocks running alone.
_MIN_PERIOD, _MAX_FOLDS = 1 << 18, 32
Copy = Callable[[Tensor], Tensor]
Geometry = tuple[tuple[int, ...], tuple[int, ...]]


class Call(NamedTuple):
    """A call, less its tensors. Those go beside it: `x`, then each operand that is one.

    The operands are the initial states, then the parameters.
    """

    program: Program
    preference: Preference
    kinds: str  # For each operand, "t" if it is a tensor and "n" if it is a number.
    numbers: Sequence[float]
    dtype: torch.dtype  # Of the input. Backward may get a narrower copy in its place.
    with_bits: bool = False  # Forward also writes the output packed, as its last result.
    states_only: bool = False  # Forward writes no output and no traces.
    folded: tuple[int, ...] | None = None  # The kernel sums most of a gradient of this shape.
    flat: tuple[int, ...] = ()  # The places of the tensors whose gradients must be vectors.

    def names(self, kind: str) -> list[str]:
        operands = zip(self.program.step.operands, self.kinds, strict=True)
        return [name for name, its_kind in operands if its_kind == kind]


class Output(NamedTuple):
    """A new tensor. It holds `stacked` of the job's outputs, along a first axis if several."""

    geometry: Geometry | None  # Its shape and strides. The kernel decides those of a sum.
    dtype: torch.dtype
    stacked: int
    is_folded: bool = False


class LaunchSpec(NamedTuple):
    job: Job
    # For each input, its place among the pass's tensors or its numbers, and any copy it needs.
    inputs: list[tuple[int, Copy | None]]
    outputs: list[Output]


class Group(NamedTuple):
    """Tensors of a call whose gradients share one output, so that one sum serves them all."""

    indices: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_summed: bool


class _Wanted(NamedTuple):
    names: Sequence[str]
    kind: _Kind
    dtype: torch.dtype


def checkpoint_count(steps: int) -> int:
    return (steps - 1) // CHUNK


def gradient_groups(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> list[Group]:
    whole, summed = [], defaultdict(list)
    for index in itertools.compress(itertools.count(), wanted):
        shape, dtype = tuple(tensors[index].shape), tensors[index].dtype
        if index == 0 or (shape == tensors[0].shape[1:] and math.prod(shape) != 1):
            whole.append(Group((index,), shape, dtype, False))
        else:
            summed[shape, dtype].append(index)
    return whole + [Group(tuple(indices), *key, True) for key, indices in summed.items()]


def forward_spec(
    call: Call, tensors: Sequence[Tensor], device: torch.device, final_state: bool, training: bool
) -> LaunchSpec:
    step, x = call.program.step, tensors[0]
    dtypes = Dtypes.of(step.formats, call.dtype)
    kept = kept_dtype(step.formats, x) if training else None
    saved = step.states if training and checkpoint_count(len(x)) else ()
    series = () if call.states_only else step.series
    outputs = [
        *(_Wanted([name], "checkpoint", dtypes.arithmetic) for name in saved),
        *([_Wanted(["b"], "bits", torch.uint8)] if call.with_bits else []),
        *([_Wanted(["k"], "series", kept)] if kept else []),
        *(_Wanted([name], "series", dtypes.spikes) for name in series[:1]),
        *(_Wanted([name], "series", dtypes.traces) for name in series[1:]),
        *(_Wanted([name], "each", dtypes.arithmetic) for name in step.final_states if final_state),
    ]
    names = ("x", *call.names("t"), *call.names("n"))
    given = dict(zip(names, (*tensors, *call.numbers), strict=True))
    plan = call.program.forward_plan(_target(device, call), final_state, kept is not None)
    return _recipe(plan, device, dtypes.arithmetic, given, outputs)


def backward_spec(
    call: Call,
    saved: Sequence[Tensor],
    device: torch.device,
    incoming: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> LaunchSpec:
    step, dtype = call.program.step, arithmetic_dtype(call.dtype)
    sources = ["x", *call.names("t"), *step.states][: len(saved)]
    results = [f"d{name}" for name in step.series + step.final_states][: len(incoming)]
    values = (*saved, *incoming, *call.numbers)
    given: dict[str, Any] = dict(zip(sources + results + call.names("n"), values, strict=True))
    groups, outputs = gradient_groups(saved, wanted), []
    foldable = [saved[g.indices[0]] for g in groups if g.is_summed and g.shape == call.folded]
    fold = _fold(Layout(saved[0]), foldable[0]) if foldable else None
    for group in groups:
        names = [f"d{sources[index]}" for index in group.indices]
        kind: _Kind = "folded" if fold and group.shape == call.folded else "each"
        kind = "sum" if math.prod(group.shape) == 1 else kind
        outputs.append(
            _Wanted(names, "series", call.dtype) if names == ["dx"] else _Wanted(names, kind, dtype)
        )
    arriving = tuple(name for name in results if given[name] is not None)
    leaving = tuple(sorted(name for output in outputs for name in output.names))
    plan = call.program.backward_plan(_target(device, call), arriving, leaving)
    return _recipe(plan, device, dtype, given, outputs, fold)


def _fold(layout: Layout, tensor: Tensor) -> tuple[int, int, int] | None:
    """The shape of the partial sums of its gradient, if those are fewer than the neurons."""
    spread = layout.as_spread("", tensor)
    if spread is None or spread.length == 1:
        return None
    unit = spread.length * spread.repeat
    rows = -(-max(_MIN_PERIOD, layout.neurons // _MAX_FOLDS) // unit)
    return (rows, spread.length, spread.repeat) if rows * unit < layout.neurons else None


def _target(device: torch.device, call: Call) -> Target:
    return Target(device.type, double=call.dtype == torch.float64)


def _recipe(
    plan: Plan,
    device: torch.device,
    dtype: torch.dtype,
    given: Mapping[str, Any],
    wanted: Sequence[_Wanted],
    fold: tuple[int, int, int] | None = None,
) -> LaunchSpec:
    x = given["x"]
    layout, period = Layout(x), math.prod(fold) if fold else None
    inputs: list[tuple[int, Copy | None]] = []

    def take(name: str, *, timed: bool) -> Any:
        value = given[name]
        argument: Number | Spread | Series | None = Number(name)
        copy: Copy | None = None
        if isinstance(value, Tensor):
            address = layout.as_series if timed else layout.as_spread
            if (argument := address(name, value)) is None:
                spread = functools.partial(layout.copy_spread, dtype=dtype)
                copy = layout.series_copier(len(value)) if timed else spread
                argument = address(name, copy(value))
        alike = [n for n in given if isinstance(given[n], float) == isinstance(value, float)]
        inputs.append((alike.index(name), copy))
        return argument

    read = [name for name in given if name in plan.inputs]
    timed = [name for name in read if name in ("x", "dy") or name.startswith("dr")]
    constants = [take(name, timed=False) for name in read if name not in timed]
    reads = [take(name, timed=True) for name in timed]
    checkpoints = [take(name, timed=True) for name in plan.states if name in given]

    writes: list[Series] = []
    results: list[Spread] = []
    outputs: list[Output] = []
    for names, kind, stored in wanted:
        geometry: Geometry | None = None
        if kind in ("series", "checkpoint"):
            steps = len(x) if kind == "series" else checkpoint_count(len(x))
            series = layout.new_series(names[0], stored, steps)
            (writes if kind == "series" else checkpoints).append(series)
            geometry = layout.series_geometry(steps)
        elif kind == "bits":
            writes.append(Bits(*layout.new_series(names[0], stored, len(x))))
            geometry = (x.numel() // 8,), (1,)
        elif fold and period and kind != "each":
            results += [Spread(name, stored, True, 1, period) for name in names]
            geometry = fold, (fold[1] * fold[2], fold[2], 1)
        else:
            length = 1 if kind == "sum" else layout.neurons
            results += [Spread(name, stored, True, 1, length) for name in names]
            geometry = None if kind == "sum" else layout.step_geometry()
        outputs.append(Output(geometry, stored, len(names), bool(fold) and kind != "each"))

    arguments: Any = map(tuple, (constants, reads, checkpoints, writes, results))
    job = Job(plan, device, dtype, len(x), layout.neurons, layout.row, *arguments)
    return LaunchSpec(dataclasses.replace(job, period=period), inputs, outputs)
