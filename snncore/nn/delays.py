"""`Filter`, `Delay` and `DelayLinear`: layers that weigh their earlier inputs."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from snncore import _torch
from snncore.backends.contract import arithmetic_dtype
from snncore.errors import check_flag
from snncore.nn.history_layer import HistoryLayer
from snncore.nn.probe import probe_of
from snncore.ops.delay_product import delay_product
from snncore.ops.delay_taps import delay_taps
from snncore.runtime.dispatch import filtered
from snncore.runtime.feedback import product_dtype
from snncore.runtime.history import after_history, without_padding
from snncore.runtime.taps import MAX_TAPS, check_taps


class Filter(HistoryLayer):
    """A filter over time: `y[t] = sum(taps[k] * x[t - k])`, where `x` is 0 before its start.

    Args:
        taps: `[K, ...]`, with K up to 256. Each tap broadcasts against one step of the input. An
            `nn.Parameter` is learned, and a plain tensor is a buffer.
        stateful: Carry the last K - 1 inputs from each call to the next, until `reset()`.
        batch_first: Inputs and outputs are `[batch, T, ...]`.

    Example:
        >>> mean = snncore.Filter(torch.tensor([0.5, 0.5]))
        >>> mean(torch.tensor([[2.0], [4.0], [0.0]])).flatten()  # [T, ...]
        tensor([1., 3., 2.])
    """

    taps: Tensor

    def __init__(self, taps: Tensor, *, stateful: bool = False, batch_first: bool = False) -> None:
        super().__init__(stateful, batch_first)
        check_taps(taps)
        if isinstance(taps, nn.Parameter):
            self.register_parameter("taps", taps)
        else:
            self.register_buffer("taps", taps)

    def _run(self, x: Tensor, history: Tensor | None, lengths: Tensor | None) -> tuple[Tensor, int]:
        check_taps(taps := self.taps, x)
        _check_reach(history, taps.shape[0] - 1)
        return filtered(x, taps, history, lengths), taps.shape[0] - 1

    def extra_repr(self) -> str:
        return self._shown(f"taps={list(self.taps.shape)}")


class _Delays(HistoryLayer):
    """A layer that learns `delay`."""

    _width: Tensor  # A kernel reads it from memory, so a new value needs no new graph.
    _width_as_given: float  # It has the digits that float32 lacks, while the two agree.

    def _make_delays(self, shape: Sequence[int], max_delay: int, width: float) -> None:
        self.max_delay = max_delay
        self.delay = nn.Parameter(torch.empty(shape))
        self.register_buffer("_width", torch.empty((), dtype=arithmetic_dtype(self.delay.dtype)))
        self.width = width

    def reset_parameters(self) -> None:
        """Draw new delays, uniform from 0 to `max_delay`."""
        nn.init.uniform_(self.delay, 0, self.max_delay)

    @property
    def max_delay(self) -> int:
        """The longest delay, in steps."""
        return self._max_delay

    @max_delay.setter
    def max_delay(self, value: int) -> None:
        if _whole_number("max_delay", value, 0) >= MAX_TAPS:
            raise ValueError(
                f"max_delay is {value}, which takes {value + 1} taps, and the limit is "
                f"{MAX_TAPS}. Use longer time steps, or two delays in a row."
            )
        self._max_delay = int(value)

    @property
    def width(self) -> float:
        """How far the taps reach beyond a delay's two nearest steps. Assign it to anneal it."""
        width, given = self._width, self._width_as_given
        if torch.compiler.is_compiling() or not _torch.has_values(width):
            return given
        stored = width.item()  # A checkpoint or an average may have changed it.
        return (
            given
            if stored == torch.tensor(given, dtype=width.dtype, device="cpu").item()
            else stored
        )

    @width.setter
    def width(self, value: float | Tensor) -> None:
        if isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad:
            value = value.item()
        if not isinstance(value, numbers.Real) or isinstance(value, bool):
            raise TypeError(
                f"width must be a number, but got {value!r:.80}. It is not learned, so assign a "
                "new one as training goes on."
            )
        if not 0 <= float(value) < math.inf:
            raise ValueError(
                f"width must be at least 0 and finite, but got {value}. End its schedule at 0, as "
                "with max(0.0, width)."
            )
        self._width_as_given = float(value)
        self._width.data.fill_(self._width_as_given)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Converts the layer. The width loses no digits by that."""
        before, width = self._width, self.width
        super()._apply(fn, recurse)
        if self._width is not before:
            self._store_width(width)
        return self

    def _load_from_state_dict(self, saved: dict[str, Any], prefix: str, *others: Any) -> None:
        # A state dict with the parameters alone leaves the width as it is.
        before = saved.setdefault(prefix + "_width", own := self._width)
        super()._load_from_state_dict(saved, prefix, *others)
        # With `assign=True`, the buffer may be another layer's, or have no memory yet.
        if self._width is not own or (before is own and own.device != self.delay.device):
            self._store_width(self.width)

    def _store_width(self, width: float) -> None:
        dtype, self._width_as_given = arithmetic_dtype(self.delay.dtype), width
        self._width = torch.full((), width, dtype=dtype, device=self.delay.device)


class Delay(_Delays):
    """Delays each of its inputs by a learned number of time steps.

    It is a filter whose tap `k`, from 0 to `max_delay`, is `max(0, 1 + width - abs(k - delay))`,
    scaled so that the taps sum to 1. A delay outside its range counts as the nearest end.

    Args:
        size: The shape of `delay`, which broadcasts against one step of the input.
        max_delay: The longest delay in steps, up to 255.
        width: With 0, a delay interpolates between two steps. A larger one spreads it over more.
        stateful: Carry the last `max_delay` inputs from each call to the next, until `reset()`.
        batch_first: Inputs and outputs are `[batch, T, ...]`.

    Example:
        >>> layer = snncore.Delay(1, max_delay=3)
        >>> _ = nn.init.constant_(layer.delay, 1.25)
        >>> layer(torch.eye(4, 1)).detach().flatten()  # [T, ..., size]
        tensor([0.0000, 0.7500, 0.2500, 0.0000])
    """

    def __init__(
        self,
        size: int | Sequence[int],
        max_delay: int,
        *,
        width: float = 0.0,
        stateful: bool = False,
        batch_first: bool = False,
    ) -> None:
        super().__init__(stateful, batch_first)
        sizes = size if isinstance(size, (tuple, list)) else [size]
        self._make_delays([_whole_number("size", each, 1) for each in sizes], max_delay, width)
        self.reset_parameters()

    @property
    def taps(self) -> Tensor:
        """The filter's taps, `[max_delay + 1, *size]`. They are differentiable in `delay`."""
        delay = self.delay
        return delay_taps(delay, self._width, self.max_delay, arithmetic_dtype(delay.dtype))

    _run = Filter._run

    def extra_repr(self) -> str:
        size = list(self.delay.shape)
        return self._shown(f"size={size}", f"max_delay={self.max_delay}", f"width={self.width}")


class DelayLinear(_Delays):
    """A Linear in which `weight[o, i]` has its own learned `delay[o, i]`, with a `Delay`'s taps.

    It takes `[T, ..., in_features]`. As a convolution over time, it follows autocast, and torch's
    setting for TF32 in convolutions.

    Args:
        in_features: The size of the input's last axis.
        out_features: That of the output's.
        max_delay: The longest delay in steps, up to 255.
        width: With 0, a delay interpolates between two steps. A larger one spreads it over more.
        bias: Whether it adds a learned `bias`.
        stateful: Carry the last `max_delay` inputs from each call to the next, until `reset()`.
        batch_first: Inputs and outputs are `[batch, T, ...]`.

    Example:
        >>> layer = snncore.DelayLinear(8, 4, max_delay=10, width=5.0)
        >>> layer(torch.rand(20, 2, 8)).shape  # [T, batch, features]
        torch.Size([20, 2, 4])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        max_delay: int,
        *,
        width: float = 0.0,
        bias: bool = True,
        stateful: bool = False,
        batch_first: bool = False,
    ) -> None:
        super().__init__(stateful, batch_first)
        self.in_features = _whole_number("in_features", in_features, 1)
        self.out_features = _whole_number("out_features", out_features, 1)
        check_flag("bias", bias)
        self.weight = nn.Parameter(torch.empty(self.out_features, self.in_features))
        self.bias = nn.Parameter(torch.empty(self.out_features)) if bias else None
        self._make_delays(self.weight.shape, max_delay, width)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw a new weight and bias as `nn.Linear` does, and delays from 0 to `max_delay`."""
        nn.Linear.reset_parameters(self)  # type: ignore[arg-type]
        super().reset_parameters()

    def _run(self, x: Tensor, history: Tensor | None, lengths: Tensor | None) -> tuple[Tensor, int]:
        weight, delay, reach = self.weight, self.delay, self.max_delay
        _check_features(x, weight, delay)
        _check_reach(history, reach)
        kernel = delay_taps(delay, self._width, reach, product_dtype(x, weight), weight)
        whole, padding = without_padding(x, lengths), reach
        if (probe := probe_of(self)) is not None:  # It counts each synapse once, as a Linear's.
            probe.observe("weight", weight)
            probe.observe("inputs", whole, whole)
        if history is not None:
            whole, padding = after_history(history, whole, reach), 0
        rows = whole if x.dim() == 3 else whole.unsqueeze(1).flatten(1, -2)
        output = delay_product(rows, kernel, self.bias, padding)
        output = output if x.dim() == 3 else output.reshape(*x.shape[:-1], weight.shape[0])
        return without_padding(output, lengths), reach

    def extra_repr(self) -> str:
        names = ("in_features", "out_features", "max_delay", "width")
        shown = [f"{name}={getattr(self, name)}" for name in names]
        return self._shown(*shown, f"bias={self.bias is not None}")


def _whole_number(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, but got {value!r:.80}. Convert it to int.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but got {value}. Pass a larger one.")
    return int(value)


@_torch.outside_jit_trace
def _check_reach(history: Tensor | None, reach: int) -> None:
    if history is not None and history.shape[-1] != reach:
        raise ValueError(
            f"this stateful layer carries {history.shape[-1]} steps from its last call, but now "
            f"reads {reach}. Call snncore.reset(model) after you change its number of taps."
        )


@_torch.outside_jit_trace
def _check_features(x: Tensor, weight: Tensor, delay: Tensor) -> None:
    if delay.shape != weight.shape:
        raise ValueError(
            f"delay has the shape {list(delay.shape)}, but must have the weight's, "
            f"{list(weight.shape)}. Give each weight a delay, as with expand_as."
        )
    if x.dim() < 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"one time step of x has the shape {list(x.shape[1:])}, but must end in in_features, "
            f"which is {weight.shape[1]}. Put the features last, as in [T, batch, features]."
        )
    if x.device != weight.device:
        raise ValueError(
            f"the weight is on {weight.device}, but must be on the input's device, {x.device}. "
            "Move its module with .to(device)."
        )
