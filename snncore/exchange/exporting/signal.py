"""The proxy that a model's code gets in the place of a tensor."""

import builtins
import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.fx import Proxy

from snncore.exchange.exporting.values import Value
from snncore.exchange.step_loop import OVER_TIME_MODULE

_QUERIES: tuple[str, ...] = ("shape", "ndim", "dtype", "size", "dim", "numel", "is_floating_point")
_QUERIES += ("is_sparse", "layout", "requires_grad")
_SEE_A_PROXY = ("torch", "snncore", "nirtorch")


class Signal(Proxy):
    """A proxy that knows its shape, so that code may branch on that."""

    tracer: Any

    def __init__(self, tracer: Any, value: Value, memory: list[Value] | None = None) -> None:
        super().__init__(tracer.blank, tracer)
        self._value = value
        # Views share this. It lists the changes in place, of which this one has seen `_version`.
        self.memory = [] if memory is None else memory
        self._version, self._model_call = len(self.memory), tracer.model_calls

    @property
    def value(self) -> Value:
        if self._model_call != self.tracer.model_calls:
            raise self.tracer.place.refusal(
                "reads a neuron's state, or keeps one of its own from call to call",
                "Use snncore.LeakyIntegrator for a voltage, and snncore.Recurrent for feedback.",
            )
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
        if name == "data":
            return self._call("detach")
        if not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"a traced tensor has no attribute {name!r}")
        return functools.partial(self._call, name)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_method", name, (self, *args), kwargs)

    def __len__(self) -> int:
        return len(self._value.meta)

    def __iter__(self) -> Any:
        return iter(self._call("unbind"))

    def __setitem__(self, index: Any, value: Any) -> None:
        self._call("__setitem__", index, value)

    __iadd__ = functools.partialmethod(_call, "add_")
    __isub__ = functools.partialmethod(_call, "sub_")
    __imul__ = functools.partialmethod(_call, "mul_")
    __itruediv__ = functools.partialmethod(_call, "div_")


@contextlib.contextmanager
def passing_for_tensors() -> Iterator[None]:
    """Makes a signal pass a model's `isinstance` test for a tensor.

    A false `__class__` would answer that too, but torch's C++ would then crash on the proxy.
    """
    plain = builtins.isinstance

    def is_instance(value: Any, classes: Any, /) -> bool:
        if type(value) is Signal:
            caller = sys._getframe(1)
            module = caller.f_globals.get("__name__", "")
            sees_a_proxy = module.partition(".")[0] in _SEE_A_PROXY and module != OVER_TIME_MODULE
            if not sees_a_proxy or caller.f_code.co_name == "is_tensor":
                value = value._value.meta
        return plain(value, classes)

    builtins.isinstance = is_instance
    try:
        yield
    finally:
        builtins.isinstance = plain
