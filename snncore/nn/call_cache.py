"""Takes a repeated call of a layer straight to its kernel.

Binding parameters and choosing a backend cost more than a kernel's launch, and on a slow host more
than a large kernel. Their outcome depends only on what the key holds, and on the layer's settings.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from snncore import _torch
from snncore.backends.script import Script
from snncore.backends.selection import ambient_preference
from snncore.frontend import binding
from snncore.memory import origin
from snncore.nn import parameters
from snncore.runtime.autograd import BoundKernel
from snncore.runtime.normalization import Normalization
from snncore.runtime.passes import GEOMETRY, PLAIN_TYPES
from snncore.runtime.spike import Surrogate

if TYPE_CHECKING:
    from snncore.nn.neuron import Neuron

MAX_ROUTES = 256
_SURROUNDINGS = (
    ambient_preference,
    torch.is_grad_enabled,
    origin.tracking,
    _torch.is_tracing,
    _torch.in_functorch_transform,
    _torch.dispatch_mode_count,
)
# From the layer, x and the given states, to the call's tensors and its key. Both are None if one of
# those is no plain tensor.
_Describe = Callable[["Neuron", Tensor, Any], tuple[Any, Hashable]]


class Shortcuts:
    """The routes of one layer, which drops them all when anything is assigned to it."""

    def __init__(self, batch_first: bool) -> None:
        self._batch_first = batch_first
        self._kinds: dict[Hashable, tuple[_Describe, dict[Hashable, BoundKernel]]] = {}

    def run(
        self,
        layer: "Neuron",
        x: Tensor,
        state: Mapping[str, Any] | None,
        record: Hashable,
        norm: Normalization | None,
    ) -> Sequence[Tensor] | None:
        """The results, or None if this call must go the long way.

        `record` is None for a call that returns no final state.
        """
        try:
            describe, routes = self._kinds[(record, *(state or ()))]
            tensors, key = describe(layer, x, state)
            route = routes[key if norm is None else (key, norm.key)]
        except (KeyError, RuntimeError, TypeError):  # The long way explains a sparse tensor.
            return None
        if norm is not None:
            tensors += norm.vectors
        if not self._batch_first:
            return route.run(tensors)
        results = route.run([x.transpose(0, 1), *tensors[1:]])
        count = len(route.call.program.step.series)
        return [*(series.transpose(0, 1) for series in results[:count]), *results[count:]]

    def add(
        self,
        layer: "Neuron",
        x: Tensor,
        state: Mapping[str, Any] | None,
        record: Hashable,
        norm: Normalization | None,
        route: BoundKernel,
    ) -> None:
        kind = (record, *(state or ()))
        if kind not in self._kinds:
            self._kinds[kind] = _write_describe(layer, list(state or ())), {}
        describe, routes = self._kinds[kind]
        tensors, key = describe(layer, x, state)
        # A surrogate's tensors are not gathered, so a call that has one goes the long way.
        if (
            tensors
            and len(tensors + (norm.vectors if norm else ())) == route.call.kinds.count("t") + 1
        ):
            if len(routes) >= MAX_ROUTES:
                routes.clear()
            routes[key if norm is None else (key, norm.key)] = route


def _write_describe(layer: "Neuron", given: list[str]) -> _Describe:
    script, tensors = Script(["layer", "x", "state"]), ["x"]

    def read(name: str) -> None:
        tensors.append(script.assign(script.call(parameters.read, "layer", script.name(name))))

    for state, start in layer._start_names().items():
        if state in given:
            tensors.append(script.assign(f"state[{script.name(state)}]"))
        elif start:
            read(start)
    for name, value in layer.params.items():
        if isinstance(value, Tensor):
            read(name)
    key = [*_write_key(script, tensors, "None, None"), f"{script.name(Surrogate._edits)}[0]"]
    if (captured := binding.captured_values(layer._step)).exist():
        key.append(script.call(captured.read, "layer._step"))
    return script.returning(map(script.as_tuple, (tensors, key)))


@functools.cache
def key_reader(count: int) -> Callable[[Sequence[Tensor]], Hashable]:
    """For that many tensors, all that a route depends on in and around them. It may be None."""
    script = Script(["tensors"])
    return script.returning(_write_key(script, script.unpack("tensors", count), "None"))


def _write_key(script: Script, tensors: list[str], unless_plain: str) -> list[str]:
    plain = script.name(PLAIN_TYPES)
    script.add(f"if {' or '.join(f'type({t}) not in {plain}' for t in tensors)}:")
    script.add(f"    return {unless_plain}")
    return [
        *map(script.call, _SURROUNDINGS),
        f"{script.name(forward_ad)}._current_level",
        *(f"{t}.device, {t}.requires_grad, {GEOMETRY.format(t)}" for t in tensors),
    ]
