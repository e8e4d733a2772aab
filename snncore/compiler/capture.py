"""Runs a model's call through Dynamo and our backend, for `compile`, `optimize` and `explain`."""

import contextlib
import contextvars
import itertools
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from snncore import _torch
from snncore.compiler import graph_breaks
from snncore.compiler.backend import Backend
from snncore.compiler.findings import Report, current_report, set_report
from snncore.compiler.synchronized import made_traceable, synchronizing
from snncore.memory.thread_state import ThreadState
from snncore.monitoring.stance import is_monitored, our_compiler_on
from snncore.nn.layer import SpikingLayer, spiking_layer
from snncore.nn.recurrent import Recurrent
from snncore.ops.conditions import must_run_plain
from snncore.runtime.bound_kernel import kernel_calls

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel, torch.jit.ScriptModule)
_LESS_MEMORY = "snncore.compile(model, recompute=True) keeps far less for backward."
_serial_numbers = itertools.count()
_is_paused = contextvars.ContextVar("is_paused", default=False)


def check_unwrapped(model: nn.Module, function: str) -> None:
    if isinstance(model, _WRAPPERS) or hasattr(model, "get_compiler_config"):
        raise TypeError(
            f"this {type(model).__name__} wraps the model or has compiled it. Call "
            f"snncore.{function} on the model itself, and wrap it afterwards."
        )


def set_copying(model: nn.Module, *, is_on: bool) -> None:
    """Makes neurons outside any graph copy their input, so that the model may change it later."""
    for layer in map(spiking_layer, model.modules()):
        if layer is not None and not isinstance(layer, Recurrent):
            vars(layer)["_keeps_a_copy"] = is_on


@contextlib.contextmanager
def capture_paused() -> Iterator[None]:
    """Makes compiled and optimized models run as Python, so that hooks and modes see each call."""
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


def is_capture_off() -> bool:
    return must_run_plain() or _is_paused.get()


def _call(
    forward: Callable[..., Any],
    model: nn.Module,
    discarding: Sequence[SpikingLayer],
    args: Any,
    kwargs: Any,
) -> Any:
    outputs = forward(model, *args, **kwargs)
    for layer in discarding:  # Inside the graph, so that their states are not among its outputs.
        layer._drop_state()
    return outputs


class Capture:
    """The graphs of one model. It does not keep the model alive."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self._has_run = backend, False
        # Dynamo keeps its graphs with a function's code, and the sizes that it saw by that name.
        code = _call.__code__.replace(co_name=f"compiled_{next(_serial_numbers)}")
        self._compiled: Callable[..., Any] = torch.compile(
            types.FunctionType(code, globals()), backend=backend
        )

    def run(
        self,
        forward: Callable[..., Any],
        model: nn.Module,
        args: Any,
        kwargs: Any,
        discarding: Sequence[SpikingLayer] = (),
    ) -> Any:
        """Returns `forward(model, *args, **kwargs)`, and drops the states of `discarding`."""
        outer = current_report()  # That of `explain`, or of a compiled model around this one.
        report, before = outer or Report(model), ThreadState()
        launches, undo = kernel_calls.count, []
        try:
            set_report(report)
            undo.append(_torch.apply_compiler_settings(**graph_breaks.settings()))
            norms = synchronizing(model.modules())
            if norms or is_monitored():
                with made_traceable(norms), our_compiler_on():
                    outputs = self._compiled(forward, model, discarding, args, kwargs)
            else:
                outputs = self._compiled(forward, model, discarding, args, kwargs)
        except BaseException as error:
            before.restore(error)
            is_short = isinstance(error, torch.OutOfMemoryError) and torch.is_grad_enabled()
            if is_short and not (self.backend.recompute or outer):
                error.args = (f"{error}\n{_LESS_MEMORY}",)
            raise
        finally:
            set_report(outer)
            for restore in undo:
                restore()
        is_first, self._has_run = not self._has_run, True
        if is_first and not outer and kernel_calls.count == launches:
            warnings.warn(
                f"no neuron of this {type(model).__name__} has reached a kernel, so compiling it "
                "gains little. If it takes one time step in a call, use snncore.over_time. "
                "print(snncore.explain(model, x)) gives the reason for each neuron and loop.",
                RuntimeWarning,
                stacklevel=1,
            )
        return outputs
