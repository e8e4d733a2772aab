"""Finds the tensors that outlive a model's `forward`, and how they depend on each other."""

import collections
import types
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor, nn

from snncore import _torch
from snncore.frontend.readers import attribute_names
from snncore.nn.layer import SpikingLayer
from snncore.runtime.autograd import nodes_behind

_MAX_OBJECTS = 10_000
_OF_ANY_MODULE = frozenset(vars(nn.Module()))
_OPAQUE = (str, int, float, type, types.ModuleType, types.FunctionType, nn.Module, type(None))


def tensors_in(roots: Iterable[object]) -> Iterator[Tensor]:
    """Looks through containers and the attributes of objects, such as a dataclass's."""
    pending = collections.deque(roots)
    seen: set[int] = set()
    while pending and len(seen) < _MAX_OBJECTS:
        if isinstance(found := pending.popleft(), _OPAQUE) or id(found) in seen:
            continue
        seen.add(id(found))
        if isinstance(found, Tensor):
            yield found
            continue
        if isinstance(found, dict | list | tuple | set | collections.deque):
            pending += found.values() if isinstance(found, dict) else found
        if hasattr(found, "__dict__") or hasattr(found, "__slots__"):
            pending += (getattr(found, name, None) for name in attribute_names(found))


def kept_by(model: nn.Module) -> list[Tensor]:
    """The tensors in the model's attributes, apart from torch's layers and the neurons."""
    values: list[object] = []
    for module in model.modules():
        if not isinstance(module, SpikingLayer) and not type(module).__module__.startswith(
            "torch."
        ):
            values += (value for name, value in vars(module).items() if name not in _OF_ANY_MODULE)
            values += _torch.own_buffers(module).values()
    return list(tensors_in(values))


def feeds_another(source: Tensor, others: Sequence[Tensor]) -> bool:
    """Whether autograd leads from one of `others` back to `source`."""
    edge = (source.grad_fn, source.output_nr)
    return source.grad_fn is not None and any(
        edge in node.next_functions for node in nodes_behind(others)
    )
