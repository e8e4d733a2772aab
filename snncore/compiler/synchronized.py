"""`SyncBatchNorm` as one node of a graph. Dynamo cannot follow the layer's own code."""

import contextlib
import itertools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, distributed, nn

from snncore.errors import SnnError
from snncore.ops import statistics
from snncore.ops.batch_norm import BatchNormCall


def synchronizing(modules: Iterable[nn.Module]) -> dict[nn.Module, Any]:
    """The layers that will synchronise, each with its group of processes."""
    return {
        norm: group
        for norm in (modules if distributed.is_available() and distributed.is_initialized() else ())
        if isinstance(norm, nn.SyncBatchNorm)
        and (group := statistics.group_of(norm))
        and getattr(norm.forward, "__func__", None) is nn.SyncBatchNorm.forward
    }


@contextlib.contextmanager
def made_traceable(groups: Mapping[nn.Module, Any]) -> Iterator[None]:
    """For one call, gives each of those layers a `forward` that Dynamo can follow."""
    try:
        for norm, group in groups.items():
            vars(norm).update(
                forward=types.MethodType(_forward, norm), snncore_group=group.group_name
            )
        yield
    finally:
        for norm, name in itertools.product(groups, ("forward", "snncore_group")):
            vars(norm).pop(name, None)


def _forward(norm: Any, input: Tensor) -> Any:
    run = OP if torch.compiler.is_dynamo_compiling() else statistics.synchronized_batch_norm
    return run(*BatchNormCall.of(norm, input).counted(norm), norm.snncore_group)


@torch.library.custom_op(
    "snncore::synchronized_batch_norm",
    mutates_args=(),
    schema="(Tensor x, Tensor? running_mean, Tensor? running_var, Tensor? weight, Tensor? bias, "
    "bool training, float momentum, float eps, str group) -> Tensor",
)
def _marker(*_: Any) -> Tensor:
    """Our backend puts `synchronized_batch_norm` in its place."""
    raise SnnError("only snncore's own backend can run this graph. Compile the model just once.")


_marker.register_fake(lambda x, *_: torch.empty_like(x))
_marker.register_autograd(lambda *_: None)
OP = torch.ops.snncore.synchronized_batch_norm.default
