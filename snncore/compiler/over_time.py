"""`over_time`: the loop over time that a training script would write, compiled."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from snncore import _torch
from snncore.compiler.backend import Backend
from snncore.compiler.capture import Capture, check_unwrapped, is_capture_off
from snncore.compiler.hidden_states import HiddenState, find_hidden_states
from snncore.compiler.optimize import allows_channels_last
from snncore.errors import check_flag
from snncore.runtime.lengths import check_lengths, kernel_lengths

_HIDDEN: Any = object()  # In the place of a state that is not passed.


def over_time(step: Callable[..., Any], *, batch_first: bool = False) -> "OverTime":
    """Run one time step over a whole sequence, a fused layer at a time.

    `run(x)` gives `torch.stack([step(x_t) for x_t in x])`. `run(x, state)` is for a step that is
    called as `output, state = step(x_t, state)`, and returns the outputs and the last state. `x`
    and each output may be a tuple of tensors. With `lengths=`, a sample's outputs are 0 after its
    length, and its states stay as they were there.

    Args:
        step: Any module or function of one time step. Its state may be hidden in modules, or be
            passed as nested tensors or None.
        batch_first: Sequences are `[batch, T, ...]`, and not `[T, batch, ...]`.

    Returns:
        A callable with no parameters of its own. `step` stays as it is.

    Example:
        >>> def leak(x, v):
        ...     v = x if v is None else 0.5 * v + x
        ...     return v, v
        >>> snncore.over_time(leak)(torch.ones(3, 1), None)[0].flatten()
        tensor([1.0000, 1.5000, 1.7500])
    """
    if not callable(step):
        raise TypeError(f"step must be a module or a function, but got {step!r:.80}")
    check_flag("batch_first", batch_first)
    return OverTime(step, batch_first)


class OverTime:
    """What `over_time` returns."""

    def __init__(self, step: Callable[..., Any], batch_first: bool) -> None:
        self.step, self.batch_first = step, batch_first
        self._capture: Capture | None = None
        self._hidden: list[HiddenState] | None = None
        if not torch.compiler.is_compiling():
            check_unwrapped(self.owner, "over_time")

    @property
    def owner(self) -> nn.Module:
        """The step's module. A function has an empty one."""
        owner = getattr(self.step, "__self__", self.step)
        return owner if isinstance(owner, nn.Module) else nn.Module()

    @_torch.never_compiled
    def __call__(self, x: Any, state: Any = _HIDDEN, *, lengths: Tensor | None = None) -> Any:
        axis, states = int(self.batch_first), () if state is _HIDDEN else (state,)
        first = _check_sequences(x, axis)
        if lengths is not None:
            lengths = _checked_lengths(lengths, first, axis)
            if self._hidden is None:
                self._hidden = self._find_hidden(_map(_at_first_step(axis), x), states)
        given = (self.step, x, states, axis, lengths, self._hidden or ())
        if is_capture_off():
            return _loop(None, *given)
        owner = self.owner
        if self._capture is None:
            self._capture = Capture(Backend(channels_last=allows_channels_last(owner)))
        return self._capture.run(_loop, owner, given, {})

    @_torch.outside_graphs
    def _find_hidden(self, x: Any, states: tuple[Any, ...]) -> list[HiddenState]:
        return find_hidden_states(self.step, self.owner, x, *states)

    def __reduce__(self) -> tuple[Any, ...]:
        return over_time, (self.step,), {"batch_first": self.batch_first}


def _at_first_step(axis: int) -> Callable[[Tensor], Tensor]:
    return lambda series: series.select(axis, 0)


def _check_sequences(x: Any, axis: int) -> Tensor:
    """Returns the first of them."""
    sequences = x if isinstance(x, tuple) else (x,)
    if not sequences or not all(isinstance(each, Tensor) for each in sequences):
        raise TypeError(f"x must be a tensor or a tuple of tensors, but got {x!r:.80}")
    form = "[batch, T, ...]" if axis else "[T, batch, ...]"
    for each in sequences:
        if each.dim() <= axis:
            raise ValueError(f"x has no time axis: its shape is {list(each.shape)}. Give {form}.")
        if each.shape[axis] == 0:
            raise ValueError(f"x has T = 0: its shape is {list(each.shape)}. Give a step or more.")
        if each.shape[axis] != sequences[0].shape[axis]:
            counts = [series.shape[axis] for series in sequences]
            raise ValueError(f"x's tensors have {counts} steps. Give each as {form}, with one T.")
    first: Tensor = sequences[0]
    return first


def _checked_lengths(lengths: Tensor, x: Tensor, axis: int) -> Tensor:
    check_lengths(lengths, x, axis)
    if not torch.compiler.is_compiling():
        kernel_lengths(lengths, x.transpose(0, axis))  # It checks their range.
    return lengths.to(x.device)


def _loop(
    _: object,
    step: Callable[..., Any],
    x: Any,
    states: tuple[Any, ...],
    axis: int,
    lengths: Tensor | None,
    hidden: Sequence[HiddenState],
) -> Any:
    """`states` has the passed state, or is empty."""
    steps = (x[0] if isinstance(x, tuple) else x).shape[axis]
    if lengths is not None:
        valid = torch.arange(steps, device=lengths.device)[:, None] < lengths
        x = _map(lambda series: _padded(valid.transpose(0, axis), series, axis), x)
    columns: list[list[Tensor]] = []
    for t in range(steps):
        before = [getattr(*each, None) for each in hidden] if lengths is not None else []
        output = step(_row(x, axis, t), *states)
        if states:
            output, state = _as_pair(output)
            _check_state(states[0], state, is_first=t == 0)
            states = (state if lengths is None else _kept(valid[t], state, states[0]),)
        for each, old in zip(hidden, before, strict=False):
            setattr(*each, _kept(valid[t], getattr(*each), old))
        _append(columns, output)
    stacks = [torch.stack(column, axis) for column in columns]
    if lengths is not None:
        stacks = [_kept(valid.transpose(0, axis), each, 0) for each in stacks]
    outputs = _like(output, stacks) if isinstance(output, tuple | list) else stacks[0]
    return (outputs, *states) if states else outputs


def _padded(valid: Tensor, series: Tensor, axis: int) -> Any:
    """Repeats each sample's first step as its padding, since a step may give NaN on any other."""
    first = _kept(valid, series, 0).narrow(axis, 0, 1).detach()
    return _kept(valid, series, first.expand_as(series))


def _row(x: Any, axis: int, t: int) -> Any:
    if isinstance(x, tuple):
        return _like(x, [_row(each, axis, t) for each in x])
    return x[:, t] if axis else x[t]


def _as_pair(returned: Any) -> Sequence[Any]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise TypeError(
            f"a step that is given a state must return (output, state), but it returned "
            f"{_describe(returned)}. If its state is hidden, call run(x) with no state."
        )
    return returned


def _append(columns: list[list[Tensor]], output: Any) -> None:
    parts = output if isinstance(output, tuple | list) else (output,)
    if not columns:
        columns += [[] for _ in parts]
    if len(parts) != len(columns) or not all(isinstance(part, Tensor) for part in parts):
        raise TypeError(
            "each step's output must be a tensor, or the same number of tensors in a tuple, but "
            f"one is {_describe(output)}. If the step returns its state, call run(x, state)."
        )
    for column, part in zip(columns, parts, strict=True):
        column.append(part)


def _check_state(old: Any, new: Any, *, is_first: bool) -> None:
    if not _fits(old, new, is_first):
        raise ValueError(
            f"a step turned the state {_describe(old)} into {_describe(new)}. Its structure and "
            "shapes must stay the same. Only the first state may have None or a number instead."
        )


def _fits(old: Any, new: Any, is_first: bool) -> bool:
    if is_first and (old is None or isinstance(old, int | float)):
        return True
    if isinstance(old, Tensor) or isinstance(new, Tensor):
        is_pair = isinstance(old, Tensor) and isinstance(new, Tensor)
        return is_pair and (
            old.shape == new.shape or (is_first and (old.dim() == 0 or old.numel() == 0))
        )
    if isinstance(old, dict) and isinstance(new, dict):
        return len(old) == len(new) and all(
            key in new and _fits(old[key], new[key], is_first) for key in old
        )
    if isinstance(old, tuple | list) and isinstance(new, tuple | list):
        pairs = zip(old, new, strict=False)
        return len(old) == len(new) and all(_fits(*pair, is_first) for pair in pairs)
    return all(isinstance(each, int | float) for each in (old, new)) or type(old) is type(new)


def _describe(value: Any) -> str:
    shapes = _map(lambda tensor: f"Tensor{list(tensor.shape)}", value)
    return str(shapes).replace("'Tensor", "Tensor").replace("]'", "]")[:200]


def _like(sequence: Any, items: list[Any]) -> Any:
    """A list, tuple or named tuple of that one's type."""
    is_named = type(sequence) not in (tuple, list)
    return type(sequence)(*items) if is_named else type(sequence)(items)


def _map(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map(function, each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return _like(value, [_map(function, each) for each in value])
    return function(value) if isinstance(value, Tensor) else value


def _kept(valid: Tensor, new: Any, old: Any) -> Any:
    """`new` for the valid samples, and `old` for the others. Where there is none, that is 0."""
    if isinstance(new, dict):
        return {key: _kept(valid, each, (old or {}).get(key)) for key, each in new.items()}
    if isinstance(new, tuple | list):
        olds = old if isinstance(old, tuple | list) else [old] * len(new)
        return _like(new, [_kept(valid, *pair) for pair in zip(new, olds, strict=True)])
    if not isinstance(new, Tensor) or new is old:
        return new
    if new.shape[: valid.dim()] != valid.shape:
        raise ValueError(
            f"with lengths, each input, output and state of a step must start with the batch "
            f"axis, but one has the shape {list(new.shape)}. Sum over the batch after the call."
        )
    is_unset = old is None or (isinstance(old, Tensor) and old.dim() and old.shape != new.shape)
    mask = valid.reshape(*valid.shape, *[1] * (new.dim() - valid.dim()))
    if isinstance(old, Tensor) and not is_unset:
        return torch.where(mask, new, old)
    return new.masked_fill(~mask, 0 if is_unset else old)
