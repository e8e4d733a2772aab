"""Which nodes may see padding.

Such a node's real steps come first, and do not depend on the padding. It must also stay finite
there, since a weight's gradient sums over all steps, and 0 times NaN is NaN.
"""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from snncore import _torch
from snncore.compiler import functions, nodes
from snncore.compiler.cuda_graphs.padded import TimeAxis
from snncore.compiler.neuron_calls import NeuronCall
from snncore.compiler.nodes import first, function_of, value_of
from snncore.compiler.passes.stretches.time_axes import expanded_index, operand_axes, summed_axes
from snncore.ops import layouts

_UNBOUNDED = functions.named(
    *("pow", "reciprocal", "sqrt", "rsqrt", "log", "log1p", "exp", "expm1")
)
_DIVIDING, _CHOOSING = functions.named("div", "truediv"), functions.named("where", "masked_fill")
_SELECTING, _NARROWING = functions.named("select"), functions.named("narrow")
_JOINING = functions.named("cat", "concat", "concatenate")
_SPREADING = functions.LIKE | functions.named("expand", "expand_as")


class Time:
    """`steps` is the symbolic T."""

    def __init__(self, steps: torch.SymInt) -> None:
        self.steps, self._symbol = steps, steps.node.expr

    def sets(self, value: Any) -> bool:
        """Whether a number, or a tensor's shape, depends on T."""
        leaves = _torch.tree_leaves([*value] if isinstance(value, torch.Size) else value)
        sizes: Any = [size for x in leaves for size in (x.shape if isinstance(x, Tensor) else [x])]
        return any(nodes.is_symbolic(x) and self._symbol in x.node.expr.free_symbols for x in sizes)

    def axis_of(self, node: Node) -> TimeAxis | None:
        """The one axis whose size is a multiple of T, give or take some steps."""
        value = value_of(node)
        tensor = value[0] if isinstance(value, list | tuple) and value else value
        axes = [at for at, size in enumerate(getattr(tensor, "shape", ())) if self.sets(size)]
        if len(axes) != 1:
            return None
        size = tensor.shape[axes[0]].node.expr.expand()
        factor = size.coeff(self._symbol)
        offset = (size / factor - self._symbol).simplify() if factor.is_positive else size
        return TimeAxis(axes[0], int(offset)) if offset.is_Integer else None

    def allows_neuron(self, call: NeuronCall) -> bool:
        """Whether `lengths` can stop it at the last real step."""
        inputs, own = call.tensors[: call.program.step.input_count], self.axis_of(call.node)
        x = value_of(inputs[0])
        if own is None or x.dim() < 2 or not nodes.are_equal(x.shape[0], self.steps + own.offset):
            return False
        return all(n in inputs and self.axis_of(n) == own for n in self._varying(call.node))

    def allows(self, node: Node) -> bool:
        varying, own = self._varying(node), self.axis_of(node)
        series = {each: self.axis_of(each) for each in varying if not _is_size(each)}
        if not self.sets(value_of(node)):
            is_of_first = varying == [first(node)]
            return not varying or (
                is_of_first and (self.sums_steps(node) or self._takes_an_early_step(node))
            )
        if own is None or None in series.values() or not _stays_finite(node, varying):
            return False
        takes_sizes = nodes.is_rearranging(node) or function_of(node) in _SPREADING | _NARROWING
        if any(
            not takes_sizes or isinstance(value_of(x), torch.SymFloat)
            for x in {*varying} - {*series}
        ):
            return function_of(node) is operator.getitem and self._shifts(node, own)
        if function_of(node) in _SPREADING:
            is_filled = "full" in function_of(node).__name__ and len(varying) > len(series)
            return not (is_filled or functions.may_draw(function_of(node)))
        if node.target is layouts.in_order or self._shifts(node, own):
            return True
        found = operand_axes(node, own.axis, self.steps + own.offset) or {}
        if nodes.is_rearranging(node) and first(node) in found:  # Others give only their shape.
            series = {first(node): series.get(first(node))}
        return bool(found) and series == {x: TimeAxis(at, own.offset) for x, at in found.items()}

    def sums_steps(self, node: Node) -> bool:
        """Whether it is a sum or a mean over time, from which the padding can be masked."""
        axes = summed_axes(node) if nodes.is_tensor(first(node)) else None
        time = self.axis_of(first(node)) if axes else None
        return bool(axes and time and time.axis in axes and self._is_bare(first(node)))

    def _varying(self, node: Node) -> list[Node]:
        return [each for each in node.all_input_nodes if self.sets(value_of(each))]

    def _takes_an_early_step(self, node: Node) -> bool:
        """Whether it picks a step by counting from the start, or reads no step at all."""
        function, x = function_of(node), first(node)
        if function in functions.LIKE or not nodes.is_tensor(x):  # An item is then a final state.
            return function in functions.LIKE or function is operator.getitem
        if (time := self.axis_of(x)) is None:
            return False
        index = _index_along(node, time.axis)
        if function in _SELECTING and len(node.args) == 3:
            index = node.args[2] if node.args[1] % value_of(x).dim() == time.axis else None
        return type(index) is int and index >= 0

    def _shifts(self, node: Node, own: TimeAxis) -> bool:
        """Whether it only drops or adds a fixed number of steps, or weighs earlier ones."""
        function, x = function_of(node), first(node)
        given: Any = node.args
        if function in _JOINING and isinstance(x, list | tuple):
            along = given[1] if given[1:] else node.kwargs.get("dim", 0)
            is_along_time = along % value_of(node).dim() == own.axis
            return (
                is_along_time and not self.sets([*map(value_of, x[:-1])]) and self._is_bare(x[-1])
            )
        if not (nodes.is_tensor(x) and self._is_bare(x) and (time := self.axis_of(x))):
            return False
        if function is operator.getitem:
            part = _index_along(node, time.axis)
            is_whole = all(
                self.sets(value_of(n)) is False or n in (x, getattr(part, "stop", None))
                for n in node.all_input_nodes
            )
            is_slice = isinstance(part, slice) and part.step is None and is_whole
            return is_slice and _is_count(part.start or 0) and _reaches_the_end(part.stop, self)
        if function in _NARROWING and len(given) == 4:
            return given[1] % value_of(x).dim() == time.axis and _is_count(given[2])
        if self._varying(node) != [x]:
            return False
        if function in functions.named("pad") and len(given) == 2 and not node.kwargs:
            *others, before, after = given[1]
            is_last = len(given[1]) == 2 * (value_of(x).dim() - time.axis)
            return is_last and _is_count(before) and not any((*others, after))
        return node.target is torch.ops.snncore.delay_product.default and time.axis == 0

    def _is_bare(self, x: Node) -> bool:
        """Whether its time axis has nothing but steps."""
        time = self.axis_of(x)
        size = time and value_of(x).shape[time.axis]
        return time is not None and nodes.are_equal(size, self.steps + time.offset)


def _is_size(node: Node) -> bool:
    return nodes.is_symbolic(value_of(node)) or isinstance(value_of(node), torch.Size)


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _reaches_the_end(stop: Any, time: Time) -> bool:
    return stop is None or (stop < 0 if type(stop) is int else time.sets(value_of(stop)))


def _index_along(node: Node, axis: int) -> Any:
    """What `x[index]` takes of that axis. None for any other node."""
    if function_of(node) is not operator.getitem:
        return None
    parts = expanded_index(node.args[1], value_of(first(node)).dim()) or ()
    return next(iter([part for part in parts if part is not None][axis:]), None)


def _stays_finite(node: Node, varying: list[Node]) -> bool:
    function, literals = nodes.unbound(node), _torch.tree_leaves((node.args, node.kwargs))
    if not all(map(math.isfinite, floats := [x for x in literals if isinstance(x, float)])):
        return False
    if "norm" in getattr(function, "__name__", "") and 0 in (
        *floats,
        node.kwargs.get("eps"),
        node.args[-1],
    ):
        return False  # With no `eps`, it divides zeros by zero.
    if function in _CHOOSING and any(
        x not in varying or function_of(x) in _SPREADING
        for x in filter(nodes.is_tensor, node.all_input_nodes)
    ):
        return False  # The padding may choose a constant that is infinite.
    is_divided = function in _DIVIDING and (
        varying != [first(node)] or first(node) in node.args[1:]
    )
    return not (function in _UNBOUNDED or is_divided or function is functional.normalize)
