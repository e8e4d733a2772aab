"""The bases of the layers that have a `step_mode`."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

from torch import Tensor, nn
from torch.fx import Proxy

from snncore.compat.spikingjelly._base_node import HasStepMode
from snncore.compat.spikingjelly.functional import multi_step_forward, seq_to_ann_forward
from snncore.nn.layer import Resettable, check_mask, reset_samples
from snncore.runtime.fx import as_leaf


class StepModule(HasStepMode, nn.Module):
    """Takes `step_mode` after the arguments of the layer's other base."""

    def __init__(self, *args: Any, step_mode: str | None = None, **kwargs: Any) -> None:
        if step_mode is None and args and isinstance(args[-1], str) and len(args[-1]) == 1:
            args, step_mode = args[:-1], args[-1]
        super().__init__(*args, **kwargs)
        self.step_mode = self._modes[0] if step_mode is None else step_mode

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, step_mode={self.step_mode}".removeprefix(", ")


class Stateless(StepModule):
    """Runs the next base class, a layer of torch's, with time as more of the batch."""

    _axes: ClassVar[tuple[int, ...]] = ()  # The numbers of axes that a sequence may have, if fixed.

    def forward(self, x: Tensor) -> Any:
        """Run the layer on one time step, or on `[T, batch, ...]` if `step_mode` is "m"."""
        if isinstance(x, Proxy):
            return as_leaf(Stateless.forward, self, x)()
        if self.step_mode == "s":
            return super().forward(x)
        if self._axes and x.dim() not in self._axes:
            raise ValueError(
                f"with step_mode='m', {type(self).__name__} takes [T, batch, channels, ...] with "
                f"{self._axes[-1]} axes, but got {list(x.shape)}. For one time step, set it to 's'."
            )
        return seq_to_ann_forward(x, [super().forward])  # torch 2.11 compiles it only in a list.


def stateless(layer: type[nn.Module], *axes: int) -> Any:
    """Makes a public class that adds a `step_mode` to a layer of torch's."""
    members = {"__module__": f"{__package__}.layer", "_axes": axes}
    members["__doc__"] = f"`nn.{layer.__name__}`, with `step_mode` as one more argument."
    return type(layer.__name__, (Stateless, layer), members)


class Remembering(StepModule, Resettable):
    """A layer that carries one tensor from call to call, until `reset()`."""

    _memory: ClassVar[str]  # That attribute's name. It is None at rest.

    def __init__(self, step_mode: str | None) -> None:
        super().__init__(step_mode=step_mode)
        setattr(self, self._memory, None)

    def single_step_forward(self, x: Tensor) -> Any:
        """Return the output for one time step."""
        raise NotImplementedError

    def multi_step_forward(self, x_seq: Tensor) -> Any:
        """Return the output for `[T, ...]`."""
        return multi_step_forward(x_seq, self.single_step_forward)

    def forward(self, x: Tensor) -> Any:
        """Return the output for one time step, or for `[T, ...]` if `step_mode` is "m"."""
        if isinstance(x, Proxy):
            return as_leaf(Remembering.forward, self, x)()
        return self.single_step_forward(x) if self.step_mode == "s" else self.multi_step_forward(x)

    def reset(self) -> None:
        """Forget what it carries."""
        setattr(self, self._memory, None)

    def detach(self) -> None:
        """Keep what it carries, but let no gradient flow back into earlier calls."""
        self._change(Tensor.detach)

    def _change(self, change: Callable[[Tensor], Tensor]) -> None:
        if (memory := getattr(self, self._memory)) is not None:
            setattr(self, self._memory, change(memory))

    def _forget(self) -> None:
        self.reset()

    def _rest_of(self, memory: Tensor) -> Tensor | float:
        """Returns the value for the samples that are reset."""
        return 0.0

    def _prepare_masked_reset(self, mask: Tensor) -> Callable[[], None]:
        check_mask(mask, getattr(self, self._memory))
        return functools.partial(
            self._change, lambda memory: reset_samples(memory, mask, self._rest_of(memory))
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._change(fn)
        super()._apply(fn, recurse)
        return self
