"""Runs a term that is in no cycle on all steps at once."""

import dataclasses
import itertools
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from snncore import _torch
from snncore.backends.layout import memory_order
from snncore.compiler import functions, nodes
from snncore.compiler.loops.lifting.calls import Custom, NeuronStep, OnCopy
from snncore.compiler.loops.lifting.elementwise import is_elementwise
from snncore.compiler.loops.lifting.emitter import Emitter
from snncore.compiler.loops.lifting.terms import EACH, Term
from snncore.compiler.loops.record import Unliftable
from snncore.compiler.nodes import value_of
from snncore.monitoring import probe
from snncore.monitoring.measures import Form
from snncore.ops.batch_norm import BatchNormCall
from snncore.ops.step_norm import batch_norm_each_step

_SPATIAL = ("conv{}d", "conv_transpose{}d", "max_pool{}d", "avg_pool{}d", "dropout{}d")
# They treat each sample alone. Each has the rank of an input with a batch, or 0 for any rank.
_BY_SAMPLE = {
    function: axes + 2
    for axes in (1, 2, 3)
    for name in (*_SPATIAL, "adaptive_avg_pool{}d", "adaptive_max_pool{}d")
    for function in functions.named(name.format(axes))
} | dict.fromkeys(functions.named("group_norm", "instance_norm", "interpolate", "batch_norm"), 0)
# They work on the last axes of their first argument, whatever comes before.
_BY_LAST_AXES = functions.named("linear", "layer_norm", "rms_norm", "embedding")
_DRAWING_EACH = functions.named(
    *("dropout", "alpha_dropout", "bernoulli", "poisson", "rand_like", "randn_like"),
    "randint_like",
)
_DRAWING_A_SHAPE = functions.named("rand", "randn")
_PRODUCTS = functions.named("matmul", "mm")
# Autocast rounds their inputs anyway.
ROUNDING = functions.named("linear", "matmul", "mm", "conv1d", "conv2d", "conv3d")
SELECTING = frozenset({Tensor.reshape, *functions.PERMUTING, *functions.POOLED_AXES})


class Values(Protocol):
    """The nodes of a run's terms."""

    emit: Emitter
    count: Any
    own: set[Term]

    def once(self, term: Term) -> Node: ...
    def series(self, term: Term, *, is_exact: bool = True) -> Node: ...
    def items(self, term: Term) -> list[Node]: ...


def batched(term: Term, values: Values) -> Node | None:
    """Returns the term as `[T, ...]`, or None if it must run a step at a time."""
    emit, op, own = values.emit, term.op, values.own
    x = term.args[0] if term.args else None
    is_alone = all(each not in own for each in term.inputs[1:]) and term.inputs[:1] == [x]
    if op is probe.OP:
        return _observed(term, values)
    if op is operator.getitem and isinstance(x, Term) and not x.is_tensor:
        return emit(op, values.series(x), term.args[1])
    if op is functional.batch_norm and (term.args[5] or not is_alone):
        return _normalized(term, values)
    if isinstance(op, Custom | NeuronStep):
        return None
    if op in _DRAWING_A_SHAPE and not term.inputs and "size" not in term.kwargs:
        return emit(op, (values.count, *term.value.shape), **term.kwargs)
    is_alone = is_alone and term.is_tensor and term.inputs[0].is_tensor
    if is_alone and (node := _with_more_axes(term, term.inputs[0], values)) is not None:
        return node
    if term.draws:
        return None
    return _broadcast(term, values) if is_elementwise(term) else _vectorized(term, values)


def _with_more_axes(term: Term, x: Term, values: Values) -> Node | None:
    """For a function of one tensor that can take time as one more axis, or as more samples."""
    emit, op, count, shape = values.emit, term.op, values.count, term.value.shape
    is_rounded = op in ROUNDING and term.value.dtype.itemsize == 2

    def call(prepare: Callable[[Node], Node] = lambda node: node) -> Node:
        series = prepare(values.series(x, is_exact=not (is_rounded or op in SELECTING)))
        args, kwargs = term.with_inputs(lambda each: series if each is x else values.once(each))
        emit.origin = term.origin
        return emit(op, *args, **kwargs)

    if op is Tensor.reshape:
        return emit.reshape(values.series(x, is_exact=False), (count, *shape))
    if op in functions.PERMUTING and nodes.is_permuting(term.origin):
        order = [0, *(axis + 1 for axis in nodes.permutation(term.origin))]
        return emit(Tensor.permute, values.series(x, is_exact=False), order)
    if op in _BY_SAMPLE and _BY_SAMPLE[op] in (0, x.value.dim()):
        return emit.reshape(call(lambda node: emit(Tensor.flatten, node, 0, 1)), (count, *shape))
    is_product = op in _PRODUCTS and len(term.inputs) == 2 and term.inputs[1].value.dim() <= 2
    if is_product:
        return emit(
            torch.matmul, values.series(x, is_exact=not is_rounded), values.once(term.inputs[1])
        )
    is_draw = term.draws and len(term.inputs) == 1
    if op in _BY_LAST_AXES or (is_draw and (op in _DRAWING_EACH or isinstance(op, OnCopy))):
        return call()
    return None


def _broadcast(term: Term, values: Values) -> Node:
    emit, rank = values.emit, term.value.dim()

    def operand(each: Term) -> Node:
        if each not in values.own:
            return values.once(each)
        node, shape = values.series(each), each.value.shape
        if rank and not shape and each.value.is_floating_point() and term.op is not Tensor.to:
            node = emit.cast(node, term.operand_dtype)  # With no axis, it took the others' dtype.
        return emit.reshape(node, (values.count, *[1] * (rank - len(shape)), *shape))

    args, kwargs = term.with_inputs(operand)
    emit.origin = term.origin
    if term.op is Tensor.expand:
        return emit.expand(args[0], (values.count, *term.value.shape))
    return emit.cast(emit(term.op, *args, **kwargs), term.value.dtype)


def _normalized(term: Term, values: Values) -> Node:
    emit, call = values.emit, BatchNormCall(*term.args)

    def vector(each: Any, *, is_written: bool) -> Any:
        if each is None or each not in values.own:
            return each and values.once(each)
        if each.op is EACH:
            items = values.items(each)
            if not is_written or len({*items}) == len(items):
                return items
        if is_written:
            raise Unliftable(
                "only some of its steps share a BatchNorm. Give each its own, or all one"
            )
        return values.series(each)

    if any(each in values.own for each in call[5:] if isinstance(each, Term)):
        raise Unliftable("a BatchNorm's momentum changes from step to step. Give it a fixed one")
    vectors = [vector(x, is_written=term.has_effect and at < 2) for at, x in enumerate(call[1:5])]
    settings = [values.once(each) if isinstance(each, Term) else each for each in call[5:]]
    series = values.series(term.args[0])
    emit.origin = term.origin
    samples = emit(Tensor.flatten, series, 0, 1)
    result = emit(batch_norm_each_step, samples, *vectors, *settings, values.count)
    return emit.reshape(result, (values.count, *term.value.shape))


def _observed(term: Term, values: Values) -> Node:
    """A monitor measures the whole sequence, as it does for a layer that takes one."""
    kind, key, (x, *others), form, is_binary = term.args
    if kind == "firing" and form == Form.ONE_STEP and others == [None]:
        tensors, form = [values.series(x), None], str(Form.TIME_FIRST)
    elif (
        kind == "firing" and form == Form.TIME_FIRST and others == [None] and x.op is Tensor.reshape
    ):
        shape = (values.count * x.value.shape[0], *x.value.shape[1:])
        tensors = [values.emit.reshape(values.series(x.args[0]), shape), None]
    elif kind == "inputs" and others[0] not in values.own:
        tensors = [values.series(x), values.once(others[0])]
    elif kind == "weight" and x not in values.own:
        tensors = [values.once(x)]
    else:
        raise Unliftable("a monitor measures something in it at each step. Leave the monitor out")
    return values.emit.add(probe.OP, (kind, key, tensors, form, is_binary), {}, None)


@dataclasses.dataclass(frozen=True, eq=False)
class Vectorized:
    """`torch.vmap` over time. It holds no term, since a term holds the whole capture."""

    function: Callable[..., Any]
    has_time: tuple[bool, ...]  # For each argument, at any depth.
    copies: bool = False  # For a function that returns views, whose strides no fake would have.
    __name__ = "for_each_step"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given: list[Any] = []
        torch.fx.node.map_aggregate((args, kwargs), given.append)

        def step(*rows: Any) -> Any:
            rest, flags = iter(rows), iter(self.has_time)
            args_now, kwargs_now = torch.fx.node.map_aggregate(
                (args, kwargs), lambda each: next(rest) if next(flags) else each
            )
            result = self.function(*args_now, **kwargs_now)
            return result if isinstance(result, Tensor) else tuple(result)

        results = torch.vmap(step)(*itertools.compress(given, self.has_time))
        return _torch.tree_map_only(Tensor, _dense_copy, results) if self.copies else results


def _dense_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _vectorized(term: Term, values: Values) -> Node | None:
    own = values.own
    has_time = tuple(isinstance(each, Term) and each in own for each in term.arguments)
    args, kwargs = term.with_inputs(lambda x: values.series(x) if x in own else values.once(x))
    function, emit = Vectorized(term.op, has_time), values.emit

    def small(each: Any) -> Any:
        """Some of vmap's rules would fix a symbolic size."""
        if isinstance(value := value_of(each), Tensor):
            geometry = ([*map(_torch.size_hint, x)] for x in (value.shape, value.stride()))
            return value.new_empty_strided(*geometry).requires_grad_(value.requires_grad)
        return _torch.size_hint(value) if isinstance(value, torch.SymInt) else value

    try:
        fakes, options = torch.fx.node.map_aggregate((args, kwargs), small)
        tried = _torch.tree_leaves(function(*fakes, **options))
    except (RuntimeError, ValueError, TypeError):
        return None
    given = [each for each in _torch.tree_leaves((fakes, options)) if isinstance(each, Tensor)]
    orders = [memory_order(each.stride()) for each in tried]
    if any(_torch.share_memory(x, y) for x in given for y in tried) or not all(
        each.permute(order).is_contiguous() for each, order in zip(tried, orders, strict=True)
    ):
        function, orders = Vectorized(term.op, has_time, True), [(*range(x.dim()),) for x in tried]
    results = []
    for series, step, order in zip(tried, _torch.tree_leaves(term.value), orders, strict=True):
        shape, kind = (values.count, *step.shape), {"dtype": series.dtype, "device": series.device}
        results.append(
            torch.empty_permuted(shape, order, **kind).requires_grad_(series.requires_grad)
        )
    emit.origin = term.origin
    return emit.add(function, args, kwargs, results[0] if term.is_tensor else tuple(results))
