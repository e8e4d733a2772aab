"""SpikingJelly's functions on whole networks. They serve the real SpikingJelly's layers too."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from snncore.compat.spikingjelly._base_node import BACKENDS, one_of
from snncore.compat.spikingjelly._missing import explaining_absence
from snncore.runtime.checks import check_module
from snncore.runtime.onnx import note_reset

__all__ = [
    "detach_net",
    "multi_step_forward",
    "reset_net",
    "seq_to_ann_forward",
    "set_backend",
    "set_step_mode",
]
__getattr__ = explaining_absence(__name__)
_Layers = Callable[[Tensor], Any] | Iterable[Callable[[Tensor], Any]]
# Containers that call their layers in single-step mode, whatever their own mode.
_STEPPING_CONTAINERS = {
    *("StepModeContainer", "MultiStepContainer", "SeqToANNContainer"),
    *("ElementWiseRecurrentContainer", "LinearRecurrentContainer"),
    *("TLastMultiStepContainer", "TLastSeqToANNContainer"),
}


def _modules(net: nn.Module) -> Iterator[Any]:
    check_module("net", net)
    return net.modules()


def _call_each(net: nn.Module, name: str) -> None:
    for module in _modules(net):
        # A failed getattr on a module takes longer than the call.
        if (hasattr(type(module), name) or name in vars(module)) and callable(
            method := getattr(module, name)
        ):
            method()


def reset_net(net: nn.Module) -> None:
    """Call `reset()` on every module in `net` that has one.

    Example:
        >>> from snncore.compat.spikingjelly import functional, neuron
        >>> node = neuron.IFNode()
        >>> _ = node(torch.full((2,), 0.5))
        >>> functional.reset_net(node)
        >>> node.v
        0.0
    """
    _call_each(net, "reset")
    note_reset(module for module in net.modules() if hasattr(type(module), "reset"))


def detach_net(net: nn.Module) -> None:
    """Call `detach()` on every module in `net` that has one.

    Example:
        >>> from snncore.compat.spikingjelly import functional, neuron
        >>> node = neuron.IFNode()
        >>> _ = node(torch.rand(2, requires_grad=True))
        >>> functional.detach_net(node)
        >>> node.v.requires_grad
        False
    """
    _call_each(net, "detach")


def set_step_mode(net: nn.Module, step_mode: str) -> None:
    """Set `step_mode`, "s" or "m", in all of `net` but inside containers that take the steps.

    Example:
        >>> from snncore.compat.spikingjelly import functional, neuron
        >>> functional.set_step_mode(node := neuron.IFNode(), "m")
        >>> node.step_mode
        'm'
    """
    one_of("step_mode", step_mode, ("s", "m"))
    modules = list(_modules(net))
    containers = (m for m in modules if _is_stepping(m))
    inside = {inner for m in containers for child in m.children() for inner in child.modules()}
    for module in modules:
        if module not in inside and hasattr(module, "step_mode"):
            module.step_mode = step_mode


def _is_stepping(module: nn.Module) -> bool:
    return any(cls.__name__ in _STEPPING_CONTAINERS for cls in type(module).__mro__)


def set_backend(
    net: nn.Module, backend: str, instance: type | tuple[type, ...] = (nn.Module,)
) -> None:
    """Set `backend` on every module in `net` that is an `instance` and supports that backend.

    Example:
        >>> from snncore.compat.spikingjelly import functional, neuron
        >>> functional.set_backend(node := neuron.IFNode(), "torch")
        >>> node.backend
        'torch'
    """
    one_of("backend", backend, BACKENDS)
    for module in _modules(net):
        if backend in getattr(module, "supported_backends", ()) and isinstance(module, instance):
            setattr(module, "backend", backend)  # noqa: B010


def _in_turn(layers: _Layers, x: Any) -> Any:
    is_several = isinstance(layers, (list, tuple, nn.Sequential, nn.ModuleList))
    each: Any = layers if is_several else [layers]
    for layer in each:
        x = layer(x)
    return x


def multi_step_forward(x_seq: Tensor, single_step_module: _Layers) -> Tensor:
    """Run layers on each time step in turn, and return their stacked outputs.

    Args:
        x_seq: The input, `[T, ...]`.
        single_step_module: A layer for one time step, or a list of them.

    Example:
        >>> from snncore.compat.spikingjelly import functional, neuron
        >>> functional.multi_step_forward(torch.full((4,), 0.5), neuron.IFNode())
        tensor([0., 1., 0., 1.])
    """
    return torch.stack([_in_turn(single_step_module, x_seq[t]) for t in range(len(x_seq))])


def seq_to_ann_forward(x_seq: Tensor, stateless_module: _Layers) -> Any:
    """Run layers with time as more of the batch, and return their output as `[T, batch, ...]`.

    Args:
        x_seq: The input, `[T, batch, ...]`.
        stateless_module: A layer with no state, or a list of them.

    Example:
        >>> from snncore.compat.spikingjelly import functional
        >>> functional.seq_to_ann_forward(torch.ones(4, 2, 3, 5), nn.Flatten()).shape
        torch.Size([4, 2, 15])
    """
    if not isinstance(x_seq, Proxy) and x_seq.dim() < 2:
        raise ValueError(f"x_seq must have the shape [T, batch, ...], but got {list(x_seq.shape)}")
    y = _in_turn(stateless_module, x_seq.flatten(0, 1))
    if isinstance(y, tuple):  # Such as a pooling's values and indices.
        return tuple([each.unflatten(0, x_seq.shape[:2]) for each in y])
    return y.unflatten(0, x_seq.shape[:2])
