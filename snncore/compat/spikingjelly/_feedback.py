"""Puts a `LinearRecurrentContainer` on the recurrent kernels, be it ours or a converted one.

Its `rc` takes the input and the last output side by side. The input's share of that product is
made for all steps at once, and the kernel makes the rest.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from snncore import _torch
from snncore.backends.selection import warn_once
from snncore.compat.spikingjelly._base_node import BaseNode
from snncore.memory.watching import is_users_hook


class FusedFeedback(nn.Module):
    """It precedes the class that has the container's plain `multi_step_forward`."""

    rc: Any
    sub_module: Any
    y: Any

    def multi_step_forward(self, x_seq: Tensor) -> Any:
        """Return the output for `[T, batch, features]`."""
        inner = self.sub_module
        *layers, node = inner if type(inner) is nn.Sequential and len(inner) else [inner]
        if reason := self._why_stepwise(x_seq, layers, node):
            _warn(reason)
        elif (results := self._run_fused(x_seq, layers, node)) is not None:
            self.y = results.states[-1].to(results.output.dtype)
            return results.output
        return super().multi_step_forward(x_seq)  # type: ignore[misc]

    def _run_fused(self, x_seq: Tensor, layers: Sequence[Any], node: Any) -> Any:
        size = self.rc.out_features
        currents = functional.linear(x_seq, self.rc.weight[:, :size], self.rc.bias)
        weight = self.rc.weight[:, size:]
        for layer in layers:
            currents, weight = (
                functional.linear(currents, layer.weight, layer.bias),
                layer.weight @ weight,
            )
        return node._with_feedback(currents, weight, 0.0 if self.y is None else self.y)

    def _why_stepwise(self, x_seq: Tensor, layers: Sequence[Any], node: Any) -> str | None:
        if not isinstance(node, BaseNode) or not all(map(_is_linear, (self.rc, *layers))):
            return "it holds more than one of snncore's neurons with any Linear layers before it"
        if not node._is_one_plain_step(is_dynamo_compiling()):
            return "its neuron has a forward of its own, stores v_seq, or has step_mode='m'"
        modules = (self.sub_module, self.rc, node, *layers)
        hooks = [hook for module in modules for hook in _torch.own_hooks(module)]
        if _torch.has_global_hook() or any(map(is_users_hook, hooks)):
            return "a hook inside it must see each step"
        if x_seq.dim() != 3 or not x_seq.shape[0]:
            return "its input is not [T, batch, features]"
        if self.y is not None and self.y.shape[:-1] != x_seq.shape[1:2]:
            raise ValueError(
                f"this container carries an output of the shape {list(self.y.shape)}, but x is "
                f"{list(x_seq.shape)}. Call functional.reset_net(model) between sequences."
            )
        return None

    def _drop_trace(self) -> None:
        """Only its neuron has one."""


def _is_linear(layer: nn.Module) -> bool:
    """A parametrization may give each step another weight."""
    is_plain = type(layer).forward is nn.Linear.forward and "forward" not in layer.__dict__
    return is_plain and not hasattr(layer, "parametrizations")


@_torch.constant_under_compile
def _warn(reason: str) -> None:
    warn_once(
        f"a LinearRecurrentContainer takes one step at a time, which is slow, since {reason}."
    )
