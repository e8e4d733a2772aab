"""Makes a step and its trace draw the same numbers, so that a validation can compare them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.program.graph import StepGraph
from snncore.program.refusals import UntraceableError

_ATEN = torch.ops.aten
# What each op gives, from a function for uniform numbers, one for normal ones, and its arguments.
_RESULTS: dict[Any, Callable[..., Tensor]] = {
    _ATEN.rand_like: lambda uniform, normal, x, **_: uniform(),
    _ATEN.randn_like: lambda uniform, normal, x, **_: normal(),
    _ATEN.bernoulli: lambda uniform, normal, x, p=None, **_: uniform() < (x if p is None else p),
    _ATEN.bernoulli_: lambda uniform, normal, x, p=0.5, **_: uniform() < p,
    _ATEN.normal: lambda uniform, normal, mean, std=1.0, **_: normal() * std + mean,
    _ATEN.normal_: lambda uniform, normal, x, mean=0.0, std=1.0, **_: normal() * std + mean,
    _ATEN.uniform_: lambda uniform, normal, x, low=0.0, to=1.0, **_: uniform() * (to - low) + low,
}


@contextlib.contextmanager
def fixed_draws(step: StepGraph, neurons: int) -> Iterator[list[int]]:
    """Yields the shape that one time step must have. Parameters must have fewer axes."""
    shape = [2, neurons] if step.draws else [neurons]
    with _FixedDraws(shape) if step.draws else contextlib.nullcontext():
        yield shape


class _FixedDraws(_torch.DispatchMode):  # type: ignore[misc]
    """Gives every draw of one kind the same numbers, so the order of the draws does not matter."""

    def __init__(self, shape: list[int]) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        # In float32, so that each dtype holds them exactly.
        self._uniform = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        self._normal = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    @_torch.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.overloadpacket not in _RESULTS or kwargs.get("generator") is not None:
            return op(*args, **kwargs)
        tensors = [each for each in args if isinstance(each, Tensor)]
        if torch.broadcast_shapes(*(each.shape for each in tensors)) != self._uniform.shape:
            raise UntraceableError(
                "it draws numbers in the shape of a parameter, which neurons would share. A kernel "
                "draws one for each neuron, so write torch.randn_like(x) for an input or a state."
            )
        found = _RESULTS[op.overloadpacket](
            self._uniform.double, self._normal.double, *args, **kwargs
        )
        if op.overloadpacket.__name__.endswith("_"):
            return args[0].copy_(found)
        return found.to(kwargs.get("dtype") or tensors[0].dtype)
