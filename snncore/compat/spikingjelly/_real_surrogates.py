"""Lets a trace pass through a surrogate of the real SpikingJelly, which it cannot look into."""

from collections.abc import Callable
from typing import Any

from snncore import surrogate as core
from snncore.compat.libraries import is_spikingjelly
from snncore.compat.spikingjelly import surrogate


class _LeakyReLUOfVersion2(surrogate.PiecewiseLeakyReLU):
    _derivative = core.PiecewiseLeakyReLU  # type: ignore[assignment]


class _DeterministicPass(surrogate._BuiltIn):
    _derivative, _arguments = core.StraightThrough, ()
    _primitive = staticmethod(lambda x: x)


_OURS: dict[str, type[surrogate._BuiltIn]] = {
    name: cls
    for name in surrogate.__all__
    if isinstance(cls := getattr(surrogate, name), type) and issubclass(cls, surrogate._BuiltIn)
}
_OURS_FOR_VERSION_2: dict[str, type[surrogate._BuiltIn]] = _OURS | {
    "PiecewiseLeakyReLU": _LeakyReLUOfVersion2,
    "DeterministicPass": _DeterministicPass,
}


def equivalent_of(cls: type) -> Callable[[Any, Any], Any] | None:
    """Returns a traceable `call(surrogate, x)` for the class, if any. Validation compares them."""
    ours = (_OURS_FOR_VERSION_2 if hasattr(cls, "_sg_params") else _OURS).get(cls.__name__)
    if ours is None or not is_spikingjelly(cls, "surrogate"):
        return None

    def call(real: Any, x: Any) -> Any:
        function = ours.spiking_function if real.spiking else ours.primitive_function
        return function(x, *(getattr(real, name) for name in ours._arguments))

    return call
