"""Writes a norm as its statistics and elementwise work, which a neuron or a region can then fuse.

It takes LayerNorm, RMSNorm, GroupNorm, InstanceNorm, and each BatchNorm that is still there.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from snncore.backends.contract import DTYPES, arithmetic_dtype
from snncore.compiler import findings, functions, nodes, norm_calls
from snncore.compiler.effects import Effects
from snncore.compiler.emitter import Emitter, emitting_before
from snncore.compiler.nodes import first, function_of, value_of
from snncore.compiler.passes import norms
from snncore.compiler.passes.layout import CHANGED
from snncore.compiler.passes.regions import members
from snncore.ops import norm_statistics, statistics

# On the first node that applies a norm. It has the norm's name.
APPLIES_NORM = "snncore_applies_norm"
_IN_KERNELS = "in compiled kernels, with any elementwise work around it"


class _Norm(NamedTuple):
    x: Any
    weight: Any
    bias: Any
    eps: Any
    axes: range
    groups: int | None = None
    is_centred: bool = True
    has_channels: bool = False  # Whether the vectors lie along axis 1, and not along `axes`.


def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> _Norm:
    rank = value_of(input).dim()
    return _Norm(input, weight, bias, eps, range(rank - len(value_of(normalized_shape)), rank))


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> _Norm:
    eps = torch.finfo(arithmetic_dtype(value_of(input).dtype)).eps if eps is None else eps
    return _layer_norm(input, normalized_shape, weight, None, eps)._replace(is_centred=False)


def _group_norm(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> _Norm:
    axes = range(2, value_of(input).dim())
    return _Norm(input, weight, bias, eps, axes, num_groups, has_channels=True)


def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: Any = 1e-5,
) -> _Norm | None:
    is_stateless = running_mean is None and running_var is None
    return _group_norm(input, None, weight, bias, eps) if is_stateless else None


READERS: dict[Any, Callable[..., _Norm | None]] = {
    functional.layer_norm: _layer_norm,
    functional.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
    functional.group_norm: _group_norm,
    functional.instance_norm: _instance_norm,
}


def rewrite(graph: Graph) -> int:
    count, effects = 0, Effects(graph)
    for node in [*graph.nodes]:
        function = function_of(node)
        if function is not functional.batch_norm and function not in READERS:
            continue
        refusal, write = (
            members.refusal(node, effects),
            _other if function in READERS else _batch_norm,
        )
        name = nodes.layer_of(node)
        if not refusal and not write(node, effects):
            refusal = "it has unusual arguments, or one changes between calls. Keep them fixed"
        count += not refusal
        finding = findings.Finding("norm", name, not refusal, refusal or _IN_KERNELS)
        if function in READERS:
            findings.note(finding)
        elif not refusal:  # The pass for BatchNorm has said that it is not fused.
            findings.revise(finding)
    return count


def _other(node: Node, effects: Effects) -> bool:
    norm = READERS[function_of(node)](*node.args, **node.kwargs)
    if not norm or not norm.axes or isinstance(norm.eps, Node) or isinstance(norm.groups, Node):
        return False
    if value_of(norm.x).dtype not in DTYPES:
        return False
    with emitting_before(node) as emit:
        settings = (tuple(norm.axes), norm.groups, norm.eps, norm.is_centred)
        found = _items(emit, emit(norm_statistics.measure, norm.x, *settings))
        found = _items(emit, emit(norm_statistics.tracked, norm.x, norm.groups, *found))
    _apply(node, norm, found, effects)
    return True


def _batch_norm(node: Node, effects: Effects) -> bool:
    read = norm_calls.read(node)
    if not (read.has_fixed_settings and read.fakes.has_usual_arguments()):
        return False
    call, x = read.call, read.fakes.input
    # Its statistics need the input in memory, so a region would have nothing to fuse it with.
    if _has_only_products(node) and norms.run_on_own_kernels(node):
        return True
    real, shape = arithmetic_dtype(x.dtype), (1, -1, *[1] * (x.dim() - 2))
    with emitting_before(node) as emit:
        if call.training:
            fakes = [x.new_empty(x.shape[1], dtype=real) for _ in range(2)]
            found = _items(emit, emit.add(_measure_batch, [tuple(call)], {}, fakes))
            found = [emit.reshape(each, shape) for each in found]
            found = _items(emit, emit(norm_statistics.tracked, call.input, None, *found))
        else:
            mean, variance = (emit.reshape(emit.cast(each, real), shape) for each in call[1:3])
            found = [mean, emit(torch.rsqrt, emit(operator.add, variance, call.eps))]
    norm = _Norm(call.input, call.weight, call.bias, call.eps, range(0), has_channels=True)
    _apply(node, norm, found, effects)
    return True


def _has_only_products(node: Node) -> bool:
    return all(
        _has_only_products(each)
        if nodes.is_rearranging(each)
        else function_of(each) in functions.PRODUCTS
        for each in nodes.readers(node)
    )


def _measure_batch(arguments: Any) -> tuple[Tensor, Tensor]:
    """Our kernel also updates the running statistics, which a region cannot."""
    with torch.no_grad():
        _, norm = statistics.measure(arguments, None, None, True)
    return norm.mean, norm.invstd


def _items(emit: Emitter, several: Node) -> list[Node]:
    return [emit(operator.getitem, several, place) for place in range(len(value_of(several)))]


def _apply(node: Node, norm: _Norm, found: Sequence[Node], effects: Effects) -> None:
    """Puts `(x - mean) * invstd * weight + bias` in the node's place."""
    path = (norm.has_channels and _path_to_average(node, effects)) or [node]
    x, last = norm.x, path[-1]
    if last is not node:
        # The average of the normalised values is the normalised average, which is smaller.
        with emitting_before(last) as emit:
            x = emit(functional.avg_pool2d, x, *last.args[1:], **last.kwargs)
    with emitting_before(last) as emit:
        results = [x]
        for function, operand in _steps(emit, norm, found):
            results.append(emit(function, results[-1], operand))
        result = emit.cast(results[-1], value_of(last).dtype)
    # It has its input's layout, and torch's may be contiguous.
    result.meta = {**last.meta, CHANGED: True}
    results[1].meta[APPLIES_NORM] = nodes.layer_of(node)
    nodes.replace(last, result)
    for each in reversed(path[:-1]):
        node.graph.erase_node(each)


def _steps(emit: Emitter, norm: _Norm, found: Sequence[Node]) -> list[tuple[Any, Node]]:
    """Each operation that applies the norm, with its operand."""
    if norm.has_channels:
        is_narrow = value_of(norm.x).itemsize == 2
        vectors = emit(norm_statistics.as_affine, *found, norm.weight, norm.bias, is_narrow)
        scale, shift, *centre = _items(emit, vectors)
        operands: list[Any] = [centre[0] if centre else None, scale, None, shift]
    else:
        operands = [found[0] if norm.is_centred else None, found[-1], norm.weight, norm.bias]
    pairs = zip((operator.sub, operator.mul, operator.mul, operator.add), operands, strict=True)
    return [(function, operand) for function, operand in pairs if operand is not None]


def _path_to_average(norm: Node, effects: Effects) -> list[Node] | None:
    """The nodes from the norm to a plain average over windows, if nothing else reads them."""
    path = [norm]
    while len(path[-1].users) == 1 and effects.is_private(path[-1]):
        path += path[-1].users
        if nodes.is_permuting(path[-1]) or not nodes.is_rearranging(path[-1]):
            break

    pool = path[-1]
    if function_of(pool) is not functional.avg_pool2d or not pool.args:
        return None
    is_alike = nodes.are_all_equal(value_of(first(pool)).shape, value_of(norm).shape)
    is_images = is_alike and value_of(norm).dim() == 4 and effects.is_quiet(norm, pool)
    arguments: Any = pool.args[1:]
    return path if is_images and functions.read_average(2, *arguments, **pool.kwargs) else None
