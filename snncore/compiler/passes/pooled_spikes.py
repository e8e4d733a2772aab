"""Joins a pool to the neuron ahead of it, where nothing else reads the spikes.

Only the run knows their layout, and so whether the block can pool them. The views between the two
stay in the graph on a stand-in with no memory, which tells the shape that the pool expects.
"""

import dataclasses
import math
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from snncore.backends.contract import DTYPES, Request
from snncore.backends.reference import ReferenceBackend
from snncore.backends.selection import Preference, first_accepting
from snncore.backends.tasks import Window
from snncore.compiler import functions, nodes
from snncore.compiler.effects import MEMORY, Effects
from snncore.compiler.nodes import first, function_of, value_of
from snncore.compiler.passes import pools, scans
from snncore.compiler.passes.layout import CHANGED
from snncore.ops import layouts, pooling
from snncore.runtime.call import SpikePool
from snncore.runtime.pooled_output import ABILITIES

_AVERAGING = {pool: axes for axes in (1, 2) for pool in functions.named(f"avg_pool{axes}d")}
_ADAPTIVE = {pool: n for n in (1, 2) for pool in functions.named(f"adaptive_avg_pool{n}d")}
_MEANS = functions.named("mean")


class _Found(NamedTuple):
    pool: SpikePool  # On the axes of the pool's own input.
    keeps_axes: bool = True


def rewrite(graph: Graph) -> int:
    """Returns the number of pools that have joined a neuron."""
    effects = Effects(graph)
    found = [(node, pool) for node in graph.nodes if (pool := _pool_of(node))]
    return sum(_fuse(node, pool, effects) for node, pool in found)


def _pool_of(node: Node) -> _Found | None:
    function, x = function_of(node), value_of(first(node))
    if not (nodes.is_tensor(node) and isinstance(x, Tensor)):
        return None
    if node.all_input_nodes != [first(node)] or value_of(node).dtype != x.dtype:
        return None
    if function in _MEANS:
        return _mean(x.dim(), *node.args[1:], **node.kwargs)
    count = functions.POOLED_AXES.get(function) or (_AVERAGING | _ADAPTIVE).get(function)
    if count not in (1, 2):
        return None
    axes = tuple(range(x.dim() - count, x.dim()))
    if function in _ADAPTIVE:
        is_global = all(nodes.are_equal(size, 1) for size in value_of(node).shape[-count:])
        return _Found(SpikePool(axes, None, True)) if is_global else None
    if function in _AVERAGING:
        window = _average(x, count, *node.args[1:], **node.kwargs)
    else:
        window = pools.window_of(node)
    return _Found(SpikePool(axes, window, function in _AVERAGING)) if window else None


def _mean(rank: int, dim: Any = None, keepdim: Any = False, **others: Any) -> _Found | None:
    if others or dim in (None, (), []) or not rank:
        return None
    axes = sorted(axis % rank for axis in ([dim] if isinstance(dim, int) else dim))
    is_run = axes[-1] - axes[0] == len(axes) - 1
    return _Found(SpikePool(tuple(axes), None, True), bool(keepdim)) if is_run else None


def _average(x: Tensor, count: int, *args: Any, **kwargs: Any) -> Window | None:
    """The window of an average pooling, unless it is known not to tile `x`."""
    window = functions.read_average(count, *args, **kwargs)
    if window is None or window.stride != window.kernel:
        return None
    pairs = zip(x.shape[-count:], window.kernel[-count:], strict=True)
    return None if any(type(size) is int and size % taps for size, taps in pairs) else window


def _fuse(node: Node, found: _Found, effects: Effects) -> bool:
    spikes, *views = path = nodes.views_before(first(node))
    neuron = first(spikes)
    if (scan := scans.scan_of(neuron)) is None or spikes.args[1] != 0:
        return False
    is_alone = all(len(nodes.readers(each)) == 1 and effects.is_private(each) for each in path)
    if not is_alone or [at for at, _ in scans.results_of(neuron)].count(0) > 1:
        return False
    if not effects.is_quiet(neuron, node):
        return False
    axes = _neuron_axes(found.pool, value_of(path[-1]).shape, value_of(spikes).shape)
    if any(map(nodes.is_permuting, views)) or not (
        axes and _can_pool(scan, value_of(spikes), axes)
    ):
        return False

    options = scan.options._replace(pool=found.pool._replace(axes=axes))
    neuron.target = dataclasses.replace(scan, options=options)
    users = list(spikes.users)
    with node.graph.inserting_after(spikes):
        given = (spikes, scans.tensors_of(neuron)[0])
        stand_in = nodes.add(node.graph, pooling.stand_in, *given, value=value_of(spikes))
    for user in users:
        user.replace_input_with(spikes, stand_in)
    for view in views:
        _on_stand_in(view)
    if found.pool.is_average:
        finish = nodes.bound(pooling.finish_pool, _plain_average(node), *found)
        nodes.retarget(node, finish, spikes, first(node))
    else:  # Later passes know that this target gives spikes.
        window = tuple(found.pool.window or ())
        nodes.retarget(node, pooling.max_pool_any, spikes, window, first(node))
    node.meta[CHANGED] = True
    return True


def _neuron_axes(pool: SpikePool, shape: Any, own: Any) -> tuple[int, ...] | None:
    """The axes of the neuron's `own` shape that hold the pooled ones of its reshape to `shape`."""

    def border(axis: int) -> int | None:
        after = math.prod(shape[axis:])
        places = reversed(range(1, len(own) + 1))
        return next((at for at in places if nodes.are_equal(math.prod(own[at:]), after)), None)

    start, end = border(pool.axes[0]), border(pool.axes[-1] + 1)
    if start is None or end is None:
        return None
    is_alike = nodes.are_all_equal(own[start:end], [shape[axis] for axis in pool.axes])
    return tuple(range(start, end)) if is_alike or pool.window is None else None


def _can_pool(scan: scans.Scan, spikes: Tensor, axes: tuple[int, ...]) -> bool:
    """Whether some layout lets the block pool, with whole bytes for each pixel."""
    program, preference = scan.block.program, Preference.resolve(scan.options.backend)
    others = math.prod(size for at, size in enumerate(spikes.shape) if at > 1 and at not in axes)
    if not program.is_binary or spikes.dtype not in DTYPES or (type(others) is int and others % 8):
        return False
    backend = first_accepting(
        preference, Request(spikes.device, scan.block.dtype, program.operations)
    )
    if backend is None or type(backend) is ReferenceBackend:  # That runs a Python loop.
        return False
    return ABILITIES.issubset(backend.operations)


def _on_stand_in(view: Node) -> None:
    function = function_of(view)
    if function is Tensor.contiguous:
        nodes.retarget(view, nodes.itself, first(view))
    else:
        nodes.retarget(
            view, nodes.bound(pooling.view_stand_in, function), *view.args, **view.kwargs
        )
    view.meta[MEMORY] = None


def _plain_average(node: Node) -> Any:
    """The function that pools the spikes where their block has not."""
    given: Any = node.args[1:], dict(node.kwargs)
    function, (args, kwargs) = function_of(node), given
    if function in _MEANS:
        return lambda x: layouts.reduce(function, x, *args, **kwargs)
    return lambda x: function(x, *args, **kwargs)
