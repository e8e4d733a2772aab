"""Runs a backward kernel on a batch of gradients, as `jacobian(vectorize=True)` and vmap give them.

Such a tensor has no memory of its own. torch takes it apart only for an op, so all gradients go
through one as a single vector, and that op launches the kernel for each member of the batch.
"""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch, registry


def is_batched(tensors: Sequence[Tensor | None]) -> bool:
    return any(each is not None and not _torch.has_storage(each) for each in tensors)


def for_each_member(launch: Callable[[Sequence[Any]], Any], tensors: Sequence[Any]) -> Any:
    """What `launch(tensors)` returns: a tensor, or a tuple of tensors and None."""
    places = [place for place, each in enumerate(tensors) if is_batched([each])]
    batched, returned = [tensors[place] for place in places], list[Any]()
    forms = [(each.shape, each.dtype) for each in batched]

    def run_one(joined: Tensor) -> Tensor:
        given = dict(zip(places, _split(joined, forms), strict=True))
        returned[:] = [launch([given.get(place, each) for place, each in enumerate(tensors)])]
        return _joined(_tensors_in(returned[0]))

    registry.register(run_one, key := uuid.uuid4().hex)
    joined = _run_registered(_joined(batched), key)
    parts = iter(_split(joined, [(each.shape, each.dtype) for each in _tensors_in(returned[0])]))
    return _torch.tree_map_only(Tensor, lambda _: next(parts), returned[0])


@torch.library.custom_op("snncore::run_registered", mutates_args=())
def _run_registered(joined: Tensor, key: str) -> Tensor:
    result: Tensor = registry.resolve(key)(joined)
    return result


@_run_registered.register_vmap
def _run_each(_: object, axes: Sequence[int], joined: Tensor, key: str) -> tuple[Tensor, int]:
    return torch.stack([_run_registered(each, key) for each in joined.unbind(axes[0])]), 0


def _tensors_in(value: Any) -> list[Tensor]:
    return [each for each in _torch.tree_leaves(value) if isinstance(each, Tensor)]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.reshape(-1).double() for each in tensors])


def _split(joined: Tensor, forms: Sequence[tuple[torch.Size, torch.dtype]]) -> list[Tensor]:
    parts = zip(joined.split_with_sizes([shape.numel() for shape, _ in forms]), forms, strict=True)
    return [part.reshape(shape).to(dtype) for part, (shape, dtype) in parts]
