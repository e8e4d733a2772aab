"""Writes a norm as its statistics and elementwise work, which a neuron or a region can then fuse.

It takes LayerNorm, RMSNorm, GroupNorm, InstanceNorm, and each BatchNorm that is still there.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.nn import functional

from snncore.backends.contract import DTYPES, arithmetic_dtype
from snncore.compiler import findings, nodes
from snncore.compiler.effects import Effects
from snncore.compiler.emitter import Emitter, emitting_before
from snncore.compiler.nodes import function_of, value_of
from snncore.compiler.passes import regions
from snncore.compiler.passes.layout import CHANGED
from snncore.ops import norm_statistics, statistics
from snncore.ops.batch_norm import BatchNormCall

# On the first node that applies a norm. It has the norm's name.
APPLIES_NORM = "snncore_applies_norm"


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
        refusal = regions.refusal(node, effects)
        if not refusal and not (_batch_norm if function is functional.batch_norm else _other)(node):
            refusal = "it has unusual arguments, or one changes between calls. Keep them fixed"
        count += not refusal
        text = refusal or "compiled with the elementwise work around it"
        finding = findings.Finding("norm", nodes.layer_of(node), not refusal, text)
        if function in READERS:
            findings.note(finding)
        elif not refusal:
            findings.revise(finding)
    return count


def _other(node: Node) -> bool:
    norm = READERS[function_of(node)](*node.args, **node.kwargs)
    if not norm or not norm.axes or isinstance(norm.eps, Node) or isinstance(norm.groups, Node):
        return False
    if value_of(norm.x).dtype not in DTYPES:
        return False
    with emitting_before(node) as emit:
        settings = (tuple(norm.axes), norm.groups, norm.eps, norm.is_centred)
        found = _items(emit, emit(norm_statistics.measure, norm.x, *settings))
        _apply(
            emit,
            node,
            norm,
            *_items(emit, emit(norm_statistics.tracked, norm.x, *found, norm.groups)),
        )
    return True


def _batch_norm(node: Node) -> bool:
    call: Any = BatchNormCall(*node.args, **node.kwargs)  # type: ignore[arg-type]
    is_fixed = not any(isinstance(setting, Node) for setting in call[5:8])
    if not (is_fixed and call._make(map_arg([*call], value_of)).has_usual_arguments()):
        return False
    x = value_of(call.input)
    real, shape = arithmetic_dtype(x.dtype), (1, -1, *[1] * (x.dim() - 2))
    with emitting_before(node) as emit:
        if call.training:
            fakes = [x.new_empty(x.shape[1], dtype=real) for _ in range(2)]
            found = _items(emit, emit.add(_measure_batch, [tuple(call)], {}, fakes))
            found = [emit.reshape(each, shape) for each in found]
            found = _items(emit, emit(norm_statistics.tracked, call.input, *found, None))
        else:
            mean, variance = (emit.reshape(emit.cast(each, real), shape) for each in call[1:3])
            found = [mean, emit(torch.rsqrt, emit(operator.add, variance, call.eps))]
        norm = _Norm(call.input, call.weight, call.bias, call.eps, range(0), has_channels=True)
        _apply(emit, node, norm, *found)
    return True


def _measure_batch(arguments: Any) -> tuple[Tensor, Tensor]:
    """Our kernel also updates the running statistics, which a region cannot."""
    with torch.no_grad():
        _, norm = statistics.measure(arguments, None, None, True)
    return norm.mean, norm.invstd


def _items(emit: Emitter, pair: Node) -> list[Node]:
    return [emit(operator.getitem, pair, place) for place in range(2)]


def _apply(emit: Emitter, node: Node, norm: _Norm, mean: Node, invstd: Node) -> None:
    """Puts `(x - mean) * invstd * weight + bias` in the node's place."""
    steps = [(operator.sub, mean)] * norm.is_centred + [(operator.mul, invstd)]
    steps += [(operator.mul, norm.weight), (operator.add, norm.bias)]
    if norm.has_channels:
        is_narrow = value_of(norm.x).itemsize == 2
        vectors = emit(norm_statistics.as_affine, mean, invstd, norm.weight, norm.bias, is_narrow)
        steps = [*zip((operator.mul, operator.add), _items(emit, vectors), strict=True)]
        steps[:0] = [] if is_narrow else [(operator.sub, emit(operator.getitem, vectors, 2))]
    results = [norm.x]
    for function, operand in (step for step in steps if step[1] is not None):
        results.append(emit(function, results[-1], operand))
    results[1].meta[APPLIES_NORM] = nodes.layer_of(node)
    result = emit.cast(results[-1], value_of(node).dtype)
    result.meta = {
        **node.meta,
        **{key: result.meta[key] for key in [APPLIES_NORM] if key in result.meta},
    }
    result.meta[CHANGED] = True  # It has its input's layout, and torch's may be contiguous.
    nodes.replace(node, result)
