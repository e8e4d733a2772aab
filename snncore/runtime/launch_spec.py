"""Describes a pass as a job, with the way from a call's values to its kernel's arguments."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from snncore.backends.contract import (
    FOLD,
    STRIDES,
    Bits,
    Broadcast,
    Job,
    Matrix,
    Number,
    RecurrentJob,
    Series,
    Spread,
    Taps,
    arithmetic_dtype,
)
from snncore.backends.formats import Dtypes, kept_dtype
from snncore.backends.layout import Layout, is_aligned, is_in_memory
from snncore.backends.product_launch import uses_tf32
from snncore.backends.selection import Preference
from snncore.program import recurrent
from snncore.program.fields import Results
from snncore.program.graph import StepGraph
from snncore.program.lower import Target
from snncore.program.plan import CHUNK, Plan, Statement
from snncore.program.program import Program
from snncore.program.variables import (
    BITS_OUTPUT,
    FIRST_INPUT,
    INPUT_COPY,
    NEURON_INDEX,
    OUTPUT,
    STEP_COUNT,
    gradient_of,
)
from snncore.runtime.call import Values
from snncore.runtime.launch import Geometry, LaunchSpec, Output, Source
from snncore.runtime.members import for_members
from snncore.runtime.sample_layout import SampleLayout
from snncore.runtime.values import Value

# "each" has a value for each neuron, and "sum" has partial sums over all of them.
# "folded" has partial sums as `[rows, length, repeat]`, for a tensor that is spread like that.
_Kind = Literal["series", "checkpoint", "bits", "each", "sum", "folded"]
# Folding leaves enough neurons side by side to fill a GPU, unless a kernel says how many that is.
_MIN_PERIOD = 1 << 18
_Fold = tuple[int, int, int]  # The shape of folded sums.
WINNERS = "w"  # Among the gradients that arrive, the bits of the elements that a pool has picked.
_SHARE = "dy_share"
_Address = Callable[[str, Tensor], Any]


class PooledGradient(NamedTuple):
    """How backward reads the gradient of an output that was pooled in windows that tile it."""

    address: Broadcast
    share: float | None  # Of each element in an average. Otherwise `WINNERS` has a bit for each.


class Variant(NamedTuple):
    """What a kernel is specialised for, apart from its tensors."""

    program: Program
    preference: Preference
    dtype: torch.dtype  # Of the first input. Backward may get a narrower copy in its place.
    folded: tuple[int, ...] | None = None  # A gradient of this shape is folded however long T is.
    vectors: tuple[str, ...] = ()  # The parameters whose gradients must have one axis.
    batch_first: bool = False  # With feedback, this decides the layout of new tensors.
    abilities: frozenset[str] = frozenset()  # The `operations` of the backend.
    pooled: PooledGradient | None = None
    at_once: int = 0  # As in a `Kernel`.
    has_members: bool = False  # With feedback, each tensor may have a first axis of members.


class Group(NamedTuple):
    """Operands whose gradients share one output, so that one sum serves them all."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_summed: bool
    is_input: bool = False

    @property
    def stack(self) -> tuple[int, ...]:
        """The first axis, along which its gradients lie. A single gradient has none."""
        return (len(self.names),) if len(self.names) > 1 else ()


class _Wanted(NamedTuple):
    names: Sequence[str]
    kind: _Kind
    dtype: torch.dtype
    fold: _Fold | None = None


def checkpoint_count(steps: int) -> int:
    return (steps - 1) // CHUNK


def layout_of(step: StepGraph, x: Tensor, batch_first: bool) -> Layout:
    return SampleLayout(x, batch_first) if step.into else Layout(x)


def allows_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and uses_tf32()


def result_names(
    program: Program, x: Tensor, *, final_state: bool, training: bool, bits: bool = False
) -> Results[str]:
    """The variables that a forward pass writes. In training, those include what backward needs."""
    step = program.step
    own = len(step.states) - step.has_count
    checkpoints = step.checkpointed if checkpoint_count(len(x)) else ()
    return Results(
        OUTPUT,
        step.trace_names,
        step.final_states if final_state else step.final_states[own:],
        INPUT_COPY if training and kept_dtype(step.formats, x) else None,
        BITS_OUTPUT if bits else None,
        (program.kept_series if step.into else checkpoints) if training else (),
    )


def forward_spec(
    variant: Variant, operands: Values, device: torch.device, written: Collection[str]
) -> LaunchSpec:
    """`written` has some or all of the names that `result_names` gives."""
    step, kept = variant.program.step, variant.program.kept_series
    dtypes = Dtypes.of(step.formats, variant.dtype)
    possible = [
        *(_Wanted([name], "checkpoint", dtypes.arithmetic) for name in step.states),
        _Wanted([BITS_OUTPUT], "bits", torch.uint8),
        _Wanted([INPUT_COPY], "series", dtypes.traces),
        _Wanted([OUTPUT], "series", dtypes.spikes),
        *(_Wanted([name], "series", dtypes.traces) for name in (*step.trace_names, *kept)),
        *(_Wanted([name], "each", dtypes.arithmetic) for name in step.final_states),
    ]
    if step.has_count and variant.dtype == torch.bfloat16 and len(operands.inputs[0]) <= 256:
        possible[-1] = possible[-1]._replace(dtype=variant.dtype)  # It holds those counts exactly.
    final_state = any(name in written for name in step.final_states)
    keeping = any(name in written for name in (INPUT_COPY, *kept))
    plan = variant.program.forward_plan(_target(device, variant), final_state, keeping)
    wanted = [output for output in possible if output.names[0] in written]
    given = by_name(variant.program, operands)
    if step.into:
        given |= zip(recurrent.first_currents(step), _first_currents(step, operands), strict=True)
    return _spec(variant, plan, device, given, wanted)


def currents_from(last: Tensor, weight: Tensor, x: Tensor) -> Sequence[Tensor]:
    """The currents of the first step. `last` need not be binary, so no kernel computes these."""
    *members, rows, size = weight.shape
    if members:
        last = last.view(*members, *[1] * (3 - last.dim()), *last.shape[1:])
    sent = last.to(weight.dtype).expand(*members, *x.shape[-2:])
    # With `out`, autocast leaves the product alone.
    product = torch.matmul(sent, weight.mT, out=sent.new_empty((*sent.shape[:-1], rows)))
    return product.tensor_split(rows // size, -1) if rows > size else (product,)


def _first_currents(step: StepGraph, operands: Values) -> Sequence[Value]:
    last, weight = operands.states[-1], operands.params[-1]
    if isinstance(last, Tensor) and isinstance(weight, Tensor):
        return currents_from(last.detach(), weight.detach(), operands.inputs[0])
    return [0.0] * len(step.into)


def backward_spec(
    variant: Variant,
    operands: Values,
    checkpoints: Sequence[Tensor],
    incoming: Mapping[str, Tensor | None],
    wanted: Collection[str],
    device: torch.device,
) -> LaunchSpec:
    """`incoming` has a gradient for each of forward's results, and `wanted` names operands."""
    program, step = variant.program, variant.program.step
    given: dict[str, Any] = by_name(program, operands)
    if step.into:
        outputs = _unsummed_gradients(variant, given[step.params[-1]], wanted)
        given |= zip((*program.kept[len(step.into) :], OUTPUT), checkpoints, strict=True)
    else:
        outputs = _grouped_gradients(variant, operands, wanted)
        given |= zip(step.checkpointed, checkpoints, strict=False)
    given |= {gradient_of(name): gradient for name, gradient in incoming.items()}
    arriving = tuple(gradient_of(name) for name in incoming if incoming[name] is not None)
    leaving = tuple(sorted(name for output in outputs for name in output.names))
    plan = program.backward_plan(_target(device, variant), arriving, leaving)
    if variant.pooled and gradient_of(OUTPUT) in plan.inputs:
        plan = _after_pool(plan, is_average=variant.pooled.share is not None)
    return _spec(variant, plan, device, given, outputs)


@functools.lru_cache(maxsize=256)
def _after_pool(plan: Plan, *, is_average: bool) -> Plan:
    """The backward plan, for a `dy` that is the gradient of each neuron's window."""
    dy, winner = gradient_of(OUTPUT), gradient_of(WINNERS)
    lines = [Statement(dy, "mul", (dy, _SHARE), exact=False)]
    if not is_average:
        lines = [
            Statement("dy_zero", "const"),
            Statement("dy_passes", "ne", (winner, "dy_zero")),
            Statement(dy, "where", ("dy_passes", dy, "dy_zero")),
        ]
    inputs = plan.inputs | {_SHARE if is_average else winner}
    return dataclasses.replace(plan, inputs=inputs, step=(*lines, *plan.step))


def _grouped_gradients(
    variant: Variant, operands: Values, wanted: Collection[str]
) -> list[_Wanted]:
    """An output for each of `gradient_groups`."""
    dtype, x = arithmetic_dtype(variant.dtype), operands.inputs[0]
    groups = gradient_groups(variant, operands, wanted)
    shapes = [group.shape for group in groups if group.is_summed and not group.is_input]
    # Over many steps, a gradient for each neuron is a small part of the traffic.
    pays = FOLD in variant.abilities and (len(x) <= CHUNK or variant.folded in shapes)
    folds = _folds(Layout(x), shapes, variant.at_once) if pays else {}
    outputs = []
    for group in groups:
        names = [*map(gradient_of, group.names)]
        if group.is_input:
            is_direct = not group.is_summed and group.dtype == variant.dtype
            outputs.append(_Wanted(names, "series", variant.dtype if is_direct else dtype))
        elif math.prod(group.shape) == 1:
            fold = next(iter(folds.values()), None)
            outputs.append(_Wanted(names, "folded" if fold else "sum", dtype, fold))
        else:
            fold = folds.get(group.shape)
            outputs.append(_Wanted(names, "folded" if fold else "each", dtype, fold))
    return outputs


def _unsummed_gradients(variant: Variant, weight: Tensor, wanted: Collection[str]) -> list[_Wanted]:
    step = variant.program.step
    inputs, others = unsummed_gradients(step, variant.dtype, weight, wanted)
    outputs = [_Wanted([gradient_of(name)], "series", dtype) for name, dtype in inputs.items()]
    stack = _Wanted([*map(gradient_of, others)], "each", arithmetic_dtype(variant.dtype))
    return [*outputs, stack] if others else outputs


def unsummed_gradients(
    step: StepGraph, dtype: torch.dtype, weight: Tensor, wanted: Collection[str]
) -> tuple[dict[str, torch.dtype], list[str]]:
    """The operands whose gradients a recurrent kernel writes, for every neuron.

    First come the inputs that are wanted or get a current, each with its gradient's dtype. Then
    come the wanted states and parameters, whose gradients share one tensor.
    """
    real = arithmetic_dtype(dtype)
    # A 16-bit gradient must not be rounded before a wider product.
    first = dtype if weight.dtype == dtype or 0 not in step.into else real
    inputs = {
        name: real if place else first
        for place, name in enumerate(step.inputs)
        if name in wanted or place in step.into
    }
    return inputs, [name for name in (*step.initial_states, *step.neuron_params) if name in wanted]


def by_name(program: Program, operands: Values) -> dict[str, Value]:
    return dict(zip(program.step.operands.flat(), operands.flat(), strict=True))


def gradient_groups(variant: Variant, operands: Values, wanted: Collection[str]) -> list[Group]:
    inputs, x = variant.program.step.inputs, operands.inputs[0]
    apart, summed = [], defaultdict(list)
    for name, tensor in by_name(variant.program, operands).items():
        if name not in wanted or not isinstance(tensor, Tensor):
            continue
        shape, dtype = tuple(tensor.shape), variant.dtype if name == FIRST_INPUT else tensor.dtype
        if name in inputs:
            apart.append(Group((name,), shape, dtype, shape != x.shape, is_input=True))
        elif shape == x.shape[1:] and math.prod(shape) != 1:
            apart.append(Group((name,), shape, dtype, False))
        else:
            summed[shape, dtype].append(name)
    return apart + [Group(tuple(names), *key, True) for key, names in summed.items()]


def _folds(
    layout: Layout, shapes: Sequence[tuple[int, ...]], at_once: int
) -> dict[tuple[int, ...], _Fold]:
    """The partial sums for gradients of those shapes, where they are fewer than the neurons."""
    spreads = {}
    for shape in shapes if layout.neurons > _MIN_PERIOD else ():
        spread = layout.as_spread("", torch.empty(shape, device="meta"))
        if spread and spread.length > 1 and spread.length * spread.repeat < layout.neurons:
            spreads[shape] = spread.length, spread.repeat
    unit = math.lcm(*map(math.prod, spreads.values()))
    period = -(-_MIN_PERIOD // unit) * unit
    if unit <= at_once < layout.neurons:
        # Each thread runs long, so any that had to wait for a second wave would double the time.
        turns = -(-layout.neurons // (at_once // unit * unit))
        period = -(-layout.neurons // (turns * unit)) * unit
    folds = {shape: (period // math.prod(sizes), *sizes) for shape, sizes in spreads.items()}
    return folds if period < layout.neurons else {}


def _target(device: torch.device, variant: Variant) -> Target:
    return Target(device.type, double=variant.dtype == torch.float64)


def _spec(
    variant: Variant,
    plan: Plan,
    device: torch.device,
    given: Mapping[str, Any],
    wanted: Sequence[_Wanted],
) -> LaunchSpec:
    if variant.has_members:
        first = {name: x[0] if isinstance(x, Tensor) else x for name, x in given.items()}
        spec = _spec(variant._replace(has_members=False), plan, device, first, wanted)
        return for_members(spec, [x for x in given.values() if not isinstance(x, float)])
    step, x = variant.program.step, given[FIRST_INPUT]
    layout = layout_of(step, x, variant.batch_first)
    period = next((math.prod(each.fold) for each in wanted if each.fold), None)
    timed = (*step.inputs, *step.states, *map(gradient_of, (*step.series, WINNERS)))
    read = [name for name in given if name in plan.inputs]
    arguments = _Arguments(variant, layout, given)
    constants = [arguments.constant(name) for name in read if name not in timed]
    fixed: Any = {STEP_COUNT: float(len(x)), _SHARE: variant.pooled and variant.pooled.share}
    constants += [arguments.number(name, fixed[name]) for name in fixed if name in plan.inputs]
    reads = [arguments.series(name) for name in read if name in timed]
    checkpoints = [arguments.checkpoints(name) for name in plan.states if name in given]

    writes: list[Series] = []
    results: list[Spread] = []
    outputs: list[Output] = []
    for names, kind, stored, fold in wanted:
        geometry: Geometry | None = None
        if kind in ("series", "checkpoint"):
            steps = len(x) if kind == "series" else checkpoint_count(len(x))
            series = layout.new_series(names[0], stored, steps)
            (writes if kind == "series" else checkpoints).append(series)
            geometry = layout.series_geometry(steps)
        elif kind == "bits":
            writes.append(Bits(*layout.new_series(names[0], stored, len(x))))
            geometry = (x.numel() // 8,), (1,)
        elif fold and period:
            results += [Spread(name, stored, True, 1, period) for name in names]
            geometry = fold, (fold[1] * fold[2], fold[2], 1)
        else:
            length = 1 if kind == "sum" else layout.neurons
            results += [Spread(name, stored, True, 1, length) for name in names]
            geometry = None if kind == "sum" else layout.step_geometry()
        outputs.append(Output(names, geometry, stored, fold is not None))

    sizes = (arithmetic_dtype(variant.dtype), len(x), layout.neurons, layout.row)
    groups: Any = map(tuple, (constants, reads, checkpoints, writes, results))
    fields: Any = (plan, device, *sizes, *groups, period)
    fields += (layout.numbering if NEURON_INDEX in plan.inputs else (),)
    if not step.into:
        return LaunchSpec(Job(*fields), arguments.sources, outputs)
    sent, received = recurrent.product_of(step, backward=plan.backward)
    matrix, source = arguments.matrix(step.params[-1], transposed=plan.backward)
    taps, sources = arguments.taps(step.params[-2]) if step.has_taps else (None, [])
    job = RecurrentJob(
        *fields,
        matrix=matrix,
        sent=tuple(series for name in sent for series in writes if series.name == name),
        received=received,
        is_binary=variant.program.is_binary and not (plan.backward or taps),
        allows_tf32=allows_tf32(device),
        taps=taps,
    )
    return LaunchSpec(job, arguments.sources, outputs, [*sources, source])


class _Arguments:
    """Describes the values that a kernel reads. Ask in the order of the job's arguments."""

    def __init__(self, variant: Variant, layout: Layout, given: Mapping[str, Any]) -> None:
        self.sources: list[Source] = []
        self._variant, self._layout, self._given = variant, layout, given
        self._arithmetic = arithmetic_dtype(variant.dtype)
        self._numbers = [name for name in given if isinstance(given[name], float)]
        self._tensors = [name for name in given if name not in self._numbers]

    def constant(self, name: str) -> Any:
        if name in self._numbers:
            self.sources.append(Source("numbers", self._numbers.index(name), None))
            return Number(name)
        copy = functools.partial(self._layout.copy_spread, dtype=self._arithmetic)
        address = self._either(self._layout.as_spread, self._layout.as_strided_spread)
        return self._tensor(name, address, copy)

    def number(self, name: str, value: float) -> Number:
        """One that is the same in every call."""
        self.sources.append(Source("tensors", self._tensors.index(FIRST_INPUT), lambda _: value))
        return Number(name)

    def series(self, name: str) -> Any:
        layout, tensor = self._layout, self._given[name]
        if name == gradient_of(WINNERS):
            bits = Bits(*layout.new_series(name, torch.uint8, layout.shape[0]))
            return self._tensor(name, lambda *_: bits, Tensor.clone)
        if name == gradient_of(OUTPUT) and (pooled := self._variant.pooled):
            return self._tensor(name, lambda *_: pooled.address._replace(name=name), Tensor.clone)
        if name not in self._variant.program.step.inputs[1:]:
            address = self._either(layout.as_series, layout.as_strided)
            return self._tensor(name, address, layout.copy_series)
        # A backend has agreed to the first input's dtype alone.
        is_readable = tensor.dtype in (self._variant.dtype, self._arithmetic, torch.bool)
        dtype = tensor.dtype if is_readable else self._arithmetic
        copy = functools.partial(layout.copy_broadcast, dtype=dtype)
        address = self._either(layout.as_later_input, layout.as_strided)
        return self._tensor(name, address, copy, must_copy=not is_readable)

    def checkpoints(self, name: str) -> Any:
        return self._tensor(name, self._layout.as_series, self._layout.copy_series)

    def _either(self, simple: _Address, strided: _Address) -> _Address:
        """Tries `strided` after `simple`, if the backend can follow it."""
        if STRIDES not in self._variant.abilities:
            return simple
        return lambda name, tensor: simple(name, tensor) or strided(name, tensor)

    def matrix(self, name: str, *, transposed: bool) -> tuple[Matrix, Source]:
        is_readable = is_in_memory(self._given[name])

        def convert(weight: Tensor) -> Tensor:
            weight = weight if is_readable else weight.clone()
            return weight.t() if transposed else weight

        like, source = (
            convert(self._given[name]),
            Source("tensors", self._tensors.index(name), convert),
        )
        return Matrix("weight", like.dtype, is_aligned(like), *like.stride()), source

    def taps(self, name: str) -> tuple[Taps, list[Source]]:
        def convert(taps: Tensor) -> Tensor:
            is_readable = taps.is_contiguous() and is_in_memory(taps)
            return taps if is_readable else taps.clone(memory_format=torch.contiguous_format)

        like = convert(self._given[name])
        count, rows, size = like.shape
        taps = Taps("taps", like.dtype, is_aligned(like), count, rows * size, size * (rows > 1))
        return taps, [Source("tensors", self._tensors.index(name), convert)]

    def _tensor(
        self,
        name: str,
        address: _Address,
        copy: Callable[[Tensor], Tensor],
        *,
        must_copy: bool = False,
    ) -> Any:
        tensor = self._given[name]
        argument = None if must_copy else address(name, tensor)
        self.sources.append(
            Source("tensors", self._tensors.index(name), None if argument else copy)
        )
        return argument or address(name, copy(tensor))
