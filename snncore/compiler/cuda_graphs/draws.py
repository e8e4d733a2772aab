"""Lets a replayed graph draw its random numbers from a generator of its own.

torch's default generator serves every thread. A recording would lock the others out of it, and a
forward pass that runs again would have to rewind it under them.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Generator, Tensor
from torch.fx import Graph

from snncore import _torch
from snncore.compiler import functions, nodes

_ATEN = torch.ops.aten
# Older versions of torch take no generator for these.
_FILLS: dict[Any, Callable[..., Tensor]] = {
    _ATEN.rand_like: Tensor.uniform_,
    _ATEN.randn_like: Tensor.normal_,
}
_generator = contextvars.ContextVar[Generator | None]("generator", default=None)


@contextlib.contextmanager
def drawing_from(generator: Generator | None) -> Iterator[None]:
    """Makes the rewritten graphs that this thread runs use that generator."""
    token = _generator.set(generator)
    try:
        yield
    finally:
        _generator.reset(token)


def rewrite(graph: Graph) -> None:
    """Makes each call that may draw follow `drawing_from`."""
    for node in graph.nodes:
        if functions.may_draw(function := nodes.function_of(node)):
            nodes.retarget(node, nodes.bound(draw, function), *node.args, **node.kwargs)


def draw(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function with the generator of `drawing_from`, if there is one."""
    generator = _generator.get()
    with contextlib.nullcontext() if generator is None else _WithGenerator(generator):
        return function(*args, **kwargs)


class _WithGenerator(_torch.DispatchMode):  # type: ignore[misc]
    """Gives each op that draws the generator. One that takes none raises, and is not replayed."""

    def __init__(self, generator: Generator) -> None:
        super().__init__()
        self.generator = generator

    @_torch.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _torch.can_decompose(op):  # Only under inference mode does such an op come this far.
            with self:
                return _torch.decompose(op, *args, **kwargs)
        given = _torch.op_arguments(op, args, kwargs)
        if not functions.is_seeded(op) or given.get("generator") or given.get("dropout_p") == 0:
            return op(*args, **kwargs)
        if op is _ATEN.native_dropout.default:
            return self._dropout(*args, **kwargs)
        if fill := _FILLS.get(op.overloadpacket):
            return fill(_ATEN.empty_like(*args, **kwargs), generator=self.generator)
        return op.overloadpacket(*args, **kwargs | {"generator": self.generator})

    def _dropout(self, x: Tensor, p: float, train: bool | None) -> Any:
        if train is False or p == 1:  # It draws nothing.
            return torch.native_dropout(x, p, train)
        output, mask = _torch.fused_dropout(x, 1 - p, self.generator)
        return output, mask.view(torch.bool)
