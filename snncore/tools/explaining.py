"""`explain`: which backend a layer's call gets, and why."""

import inspect
from typing import Any

from torch import Tensor, nn

from snncore import _torch
from snncore.backends.selection import Choice
from snncore.compat.spikingjelly._feedback import FusedFeedback
from snncore.errors import SnnError
from snncore.functional import as_inputs
from snncore.nn.example_run import leaving_no_trace
from snncore.nn.layer import SpikingLayer, explain_loop
from snncore.runtime.recurrent.explanation import RecurrentChoice

_ENTRIES = ("forward", "multi_step_forward")


def explain(layer: nn.Module, x: Tensor | tuple[Tensor, ...]) -> Choice | RecurrentChoice:
    """Say which backend `layer(x)` gets, as `.backend`, and why others refuse, as `.refused`.

    Only the first input decides, so it may stand for a tuple of several. For a `Recurrent`,
    `.path` and `.reason` say how that backend runs it, and why. A subclass's own `forward` is run
    once, to see whether it reaches a kernel, and what that changes in the layer is put back.
    """
    if not isinstance(layer, SpikingLayer | FusedFeedback):
        raise TypeError(f"layer must be a snncore.Neuron, but got a {type(layer).__name__}")
    inputs = as_inputs(x)
    choice = layer._explain(next(iter(inputs), x))  # type: ignore[arg-type]
    own = [
        name for name in _ENTRIES if (method := getattr(layer, name, None)) and _is_users(method)
    ]
    if choice.backend in (None, "reference") or not own or _reaches_a_kernel(layer, inputs):
        return choice
    reason = f"its own {own[0]} reaches no kernel. Call super().{own[0]}, or write a step function"
    loop = explain_loop(reason)
    return RecurrentChoice(*loop, "loop", reason) if isinstance(choice, RecurrentChoice) else loop


def _is_users(method: Any) -> bool:
    module = getattr(inspect.unwrap(method), "__globals__", {}).get("__name__")
    return str(module).partition(".")[0] != "snncore"


class _Reached(BaseException):
    """No handler of the user's should take it for an error."""


class _UntilAKernel(_torch.DispatchMode):  # type: ignore[misc]
    """Under a dispatch mode, each call of a kernel shows as one of our ops."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "snncore":
            raise _Reached
        return op(*args, **(kwargs or {}))


def _reaches_a_kernel(layer: nn.Module, inputs: tuple[Tensor, ...]) -> bool:
    try:
        with leaving_no_trace(layer):
            copies = [x.clone() if isinstance(x, Tensor) else x for x in inputs]
            with _UntilAKernel():
                layer.forward(*copies)
    except _Reached:
        return True
    except Exception as error:
        raise SnnError(
            f"explain could not run this {type(layer).__name__}'s own forward ({error}), to see "
            "whether it reaches a kernel. Give all its arguments as a tuple."
        ) from error
    return False
