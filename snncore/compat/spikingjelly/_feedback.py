"""Puts a `LinearRecurrentContainer` on the recurrent kernels, be it ours or a converted one.

The container's `rc` takes the input and the last output side by side. The input's share of that
product is made for all steps at once, and the kernel makes the rest.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from snncore import _torch
from snncore.backends.selection import warn_once
from snncore.compat.methods import feedback
from snncore.compat.spikingjelly._base_node import BaseNode
from snncore.memory.watching import is_users_hook
from snncore.nn.layer import (
    Resettable,
    check_mask,
    companion_of,
    detached,
    explain_loop,
    reset_samples,
)
from snncore.nn.probe import probe_of, sent_back
from snncore.runtime.explanation import RecurrentChoice

_STEPS = ("single_step_forward", "single_step_functional_forward")


class FusedFeedback(Resettable):
    """Fuses a container's sequences. A later base class has the plain `multi_step_forward`."""

    rc: Any
    sub_module: Any
    y: Any

    def multi_step_forward(self, x_seq: Tensor) -> Any:
        """Return the output for `[T, batch, features]`."""
        output = self._fused_sequence(x_seq)
        return super().multi_step_forward(x_seq) if output is None else output  # type: ignore[misc]

    def _fused_sequence(self, x_seq: Tensor) -> Any:
        """Return the output for `[T, batch, features]`, or None if it needs a step at a time."""
        *layers, node = self._inner_layers()
        last = 0.0 if self.y is None else self.y
        if reason := self._why_stepwise(x_seq, layers, node):
            _warn(reason)
        elif results := node._with_feedback(*self._currents_and_weight(x_seq, layers), last):
            self.y = results.states[-1].to(results.output.dtype)
            self._observe_layers(x_seq, results.output, last)
            return results.output
        return None

    def _observe_layers(self, x_seq: Tensor, output: Tensor, last: object) -> None:
        """Shows a monitor what each inner layer would have got or given, had it been called."""
        *layers, node = self._inner_layers()
        if probe := probe_of(node):
            probe.observe("firing", output, None)
        if not [layer for layer in (self.rc, *layers) if probe_of(layer)]:
            return
        x = torch.cat([x_seq.detach(), sent_back(output, last)], -1)
        for layer in (self.rc, *layers):
            if probe := probe_of(layer):
                probe.observe("weight", layer.weight)
                probe.observe("feedback", x, None)
            if layers and layer is not layers[-1]:
                with torch.no_grad():
                    x = functional.linear(x, layer.weight, layer.bias)

    def _explain(self, x_seq: Tensor) -> RecurrentChoice:
        *layers, node = self._inner_layers()
        reason = self._why_stepwise(x_seq, layers, node) or node._current_trace().failure
        if self.step_mode != "m":
            reason = "its step_mode is 's'"
        if reason:
            choice = node._explain(x_seq) if isinstance(node, BaseNode) else explain_loop(reason)
            return RecurrentChoice(choice.backend, choice.refused, "loop", reason)
        currents, weight = self._currents_and_weight(x_seq, layers)
        return feedback.explain(node, currents, weight, node._explain(currents))

    def _inner_layers(self) -> list[Any]:
        inner = self.sub_module
        *layers, node = inner if type(inner) is nn.Sequential and len(inner) else [inner]
        return [*layers, companion_of(node) if isinstance(node, nn.Module) else node]

    def _currents_and_weight(self, x_seq: Tensor, layers: Sequence[Any]) -> tuple[Tensor, Tensor]:
        size = self.rc.out_features
        currents = functional.linear(x_seq, self.rc.weight[:, :size], self.rc.bias)
        weight = self.rc.weight[:, size:]
        for layer in layers:
            currents = functional.linear(currents, layer.weight, layer.bias)
            weight = layer.weight @ weight
        return currents, weight

    def _has_its_own_step(self) -> bool:
        return any(name in self.__dict__ for name in _STEPS)

    def _why_not_fusable(self, layers: Sequence[Any], node: Any) -> str | None:
        if not isinstance(node, BaseNode) or not all(map(_is_linear, (self.rc, *layers))):
            return "it holds more than one of snncore's neurons with any Linear layers before it"
        if self._has_its_own_step():
            return "it has a single_step_forward of its own"
        if not node._is_one_plain_step(is_dynamo_compiling()):
            return "its neuron has a forward of its own, stores v_seq, or has step_mode='m'"
        modules = (self.sub_module, self.rc, node, *layers)
        hooks = [hook for module in modules for hook in _torch.own_hooks(module)]
        if _torch.has_global_hook() or any(map(is_users_hook, hooks)):
            return "a hook inside it must see each step"
        return None

    @_torch.outside_jit_trace
    def _why_stepwise(self, x_seq: Tensor, layers: Sequence[Any], node: Any) -> str | None:
        if reason := self._why_not_fusable(layers, node):
            return reason
        if x_seq.dim() != 3 or not x_seq.shape[0]:
            return "its input is not [T, batch, features]"
        if self.y is not None and self.y.shape[:-1] != x_seq.shape[1:2]:
            raise ValueError(
                f"this container carries an output of the shape {list(self.y.shape)}, but x is "
                f"{list(x_seq.shape)}. Call functional.reset_net(model) between sequences."
            )
        return None

    def _forget(self) -> None:
        self._owner.reset()

    def _prepare_masked_reset(self, mask: Tensor) -> Callable[[], None]:
        check_mask(mask, self.y)
        return lambda: setattr(
            self, "y", None if self.y is None else reset_samples(self.y, mask, 0)
        )

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {name: detached(state[name]) for name in ("_memories",) if name in state}


def _is_linear(layer: nn.Module) -> bool:
    """Whether it is a plain Linear. A parametrization may give each step another weight."""
    is_plain = type(layer).forward is nn.Linear.forward and "forward" not in layer.__dict__
    return is_plain and not hasattr(layer, "parametrizations")


@_torch.constant_under_compile
def _warn(reason: str) -> None:
    warn_once(
        f"a LinearRecurrentContainer takes one step at a time, which is slow, since {reason}."
    )
