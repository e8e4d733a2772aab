"""What a layer's calls share until something is assigned to it.

Splitting the parameters and finding their program cost more than a kernel's launch.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from snncore.backends.script import Script
from snncore.nn.parameters import ParameterOwner
from snncore.runtime.call_cache import CallTemplate
from snncore.runtime.spike import Surrogate
from snncore.runtime.values import Value


class LayerTemplate:
    """A `CallTemplate`, where its tensors come from, and the test of whether it still holds.

    It holds none of the layer's own tensors, which torch swaps without an assignment.
    """

    __slots__ = ("_holds", "_snapshots", "_sources", "_states", "call")

    def __init__(
        self,
        call: CallTemplate,
        holds: Callable[[], bool] | None,
        params: Iterable[Any],
        states: Sequence[tuple[str, str | None]],
        sources: Sequence[str | Tensor],
    ) -> None:
        """For each state that is a tensor, `states` has its name, and the attribute that it starts
        from unless each call brings it. For each such parameter, `sources` has the attribute, or
        the tensor itself if that belongs to a surrogate."""
        self.call, self._holds = call, holds
        self._states, self._sources = tuple(states), tuple(sources)
        snapshots = ((each, each._snapshot()) for each in _surrogates(params))
        self._snapshots = [(each, held, _comparison(len(held))) for each, held in snapshots]

    def gather(
        self, layer: ParameterOwner, starts: Mapping[str, Value], tensors: list[Any]
    ) -> bool:
        """Appends the states and parameters to `tensors`. It is false if the template is stale."""
        for surrogate, before, are_same in self._snapshots:
            if not are_same(surrogate.__dict__, before)[0]:
                return False
        if self._holds and not self._holds():
            return False
        # A state may be given as a number, and functional_call can leave None in a tensor's place.
        for state, attribute in self._states:
            tensors.append(layer._read_value(attribute) if attribute else starts[state])
            if not isinstance(tensors[-1], Tensor):
                return False
        for source in self._sources:
            tensors.append(layer._read_value(source) if type(source) is str else source)
            if not isinstance(tensors[-1], Tensor):
                return False
        return True


@functools.cache
def _comparison(count: int) -> Callable[[dict[str, Any], list[object]], tuple[bool]]:
    """Tests by identity, since `==` on a tensor would wait for the GPU."""
    script = Script(["now", "before"])
    script.add(f"if len(now) != {count}: return False,")
    pairs = zip(script.unpack("now.values()", count), script.unpack("before", count), strict=True)
    return script.returning([" and ".join(f"{now} is {before}" for now, before in pairs)])


def _surrogates(values: Iterable[Any]) -> Iterator[Surrogate]:
    for value in values:
        if isinstance(value, Surrogate):
            yield value
            yield from _surrogates(value._attributes().values())
