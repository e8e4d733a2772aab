"""Finds the tensors that outlive a model's `forward`, and how they depend on each other."""

import collections
import types
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor, nn

from snncore import _torch
from snncore.frontend.readers import attribute_names
from snncore.nn.layer import SpikingLayer

_MAX_OBJECTS = 10_000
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
    """The tensors in the model's attributes, less its parameters and its neurons' states."""
    modules = [module for module in model.modules() if not isinstance(module, SpikingLayer)]
    skipped = (_torch.MODULE_STORES[0], *_torch.MODULE_HOOKS)
    values = (value for m in modules for name, value in vars(m).items() if name not in skipped)
    return list(tensors_in(values))


def feeds_another(sources: Sequence[Tensor], tensors: Sequence[Tensor]) -> bool:
    """Whether autograd leads from one of `tensors` back to another that is among `sources`."""
    edges = {(source.grad_fn, source.output_nr) for source in sources if source.grad_fn}
    pending, seen = [tensor.grad_fn for tensor in tensors] if edges else [], {None}
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)  # type: ignore[arg-type]
            if not edges.isdisjoint(node.next_functions):
                return True
            pending += [earlier for earlier, _ in node.next_functions]
    return False
