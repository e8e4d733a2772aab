"""The proxy that a model's code gets in the place of a tensor."""

import functools
from typing import Any

from torch import Tensor
from torch.fx import Proxy

from snncore.exchange.exporting.values import Value

_QUERIES = ("shape", "ndim", "dtype", "size", "dim", "numel", "is_floating_point")


class Signal(Proxy):
    """It knows its shape, so code may branch on that."""

    tracer: Any

    def __init__(self, tracer: Any, value: Value, memory: list[Value] | None = None) -> None:
        super().__init__(tracer.blank, tracer)
        self._value = value
        # Views share this. It lists the changes in place, of which this one has seen `_version`.
        self.memory = [] if memory is None else memory
        self._version = len(self.memory)

    @property
    def value(self) -> Value:
        if self._version != len(self.memory):
            raise self.tracer.place.refusal(
                "reads a tensor that was changed through a view of it",
                "Write x = x + y for x += y.",
            )
        return self._value

    def standing_for(self, value: Value) -> "Signal":
        return Signal(self.tracer, value)

    def change_to(self, value: Value) -> "Signal":
        self.memory.append(value)
        self._value, self._version = value, len(self.memory)
        return self

    def __getattr__(self, name: str) -> Any:
        if name in _QUERIES:
            return getattr(self._value.meta, name)
        if name in ("device", "is_cuda"):
            return getattr(self.tracer.place.example, name)
        if not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"a traced tensor has no attribute {name!r}")
        return functools.partial(self._call, name)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_method", name, (self, *args), kwargs)

    def __len__(self) -> int:
        return len(self._value.meta)

    def __iter__(self) -> Any:
        return self._call("unbind")

    __iadd__ = functools.partialmethod(_call, "add_")
    __isub__ = functools.partialmethod(_call, "sub_")
    __imul__ = functools.partialmethod(_call, "mul_")
    __itruediv__ = functools.partialmethod(_call, "div_")
