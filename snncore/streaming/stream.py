"""`Stream`, which runs a model one time step at a time."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from snncore.compiler.capture import check_unwrapped
from snncore.compiler.over_time import OverTime
from snncore.errors import SnnError
from snncore.nn.layer import check_mask
from snncore.runtime.checks import check_module
from snncore.streaming import checks
from snncore.streaming.capturing import Model, cannot_stream, capture_step, owner_of, run_plain
from snncore.streaming.runner import phases
from snncore.streaming.step import Step

_STEPS_FOR_ONE = 8  # An example of one step would not show which axis is time.


class Stream:
    """Runs inference one time step at a time, at the speed of the model's kernels.

    `stream(x_t)` gives step `t` of what the model would give for the whole sequence. The stream
    has its own copy of the model's weights, and runs in eval mode.

    Args:
        model: A module for `[T, batch, ...]` that returns its output at each step, or what
            `over_time` returns. It stays as it is.
        example: An input of a few steps. Each later step has its batch, dtype and device.

    Raises:
        SnnError: If the model reads across time outside snncore's layers, as a mean over T does.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 3), snncore.LIF())
        >>> x = torch.rand(5, 2, 8)  # [T, batch, features]
        >>> stream = snncore.Stream(model, x)
        >>> torch.equal(torch.stack([stream(x_t) for x_t in x]), model(x))
        True
    """

    def __init__(self, model: Model, example: Tensor) -> None:
        _check_arguments(model, example)
        with torch.inference_mode(False), torch.no_grad():
            example = example.detach().clone(memory_format=torch.contiguous_format)
            example = torch.cat([example] * _STEPS_FOR_ONE) if len(example) == 1 else example
            with torch.random.fork_rng([example.device] * example.is_cuda):
                self._learn(model, example)
            self.reset()

    def _learn(self, model: Model, x: Tensor) -> None:
        """Captures the step on `x`. If that may not hold for more steps, it does so on more."""
        expected = run_plain(model, x)
        for _ in range(2):
            step, doubts = capture_step(model, x)
            self._bind(step, x[0])
            if error := self._error(model, x, expected):
                raise SnnError(
                    f"a step at a time, this model's results on the example are off by {error:.3g}."
                    " It may draw from Python's or NumPy's generator, or keep a state that "
                    "snncore.reset does not know. Make it depend on its input and weights alone."
                )
            x = checks.lengthened(x, max((each.steps for each in doubts), default=0))
            expected = checks.results_if_longer(model, x, expected)
            if expected is None or not (doubts or self._error(model, x, expected)):
                return
        raise cannot_stream(
            doubts[0].text
            if doubts
            else "its results depend on T, as with len(x) or x[-2:], and a stream never knows T. "
            "Apply that part to the stream's outputs."
        )

    def _error(self, model: Model, x: Tensor, expected: Any) -> float:
        self.reset()
        step = self._step
        return 0.0 if step.draws else checks.error_of(self, step.time_axes, model, x, expected)

    def _bind(self, step: Step, x: Tensor) -> None:
        self._step, self._x = step, x.clone()
        self._form = x.shape, x.dtype, x.device
        self._phase, self._kind = phases(step, self._x), x.device.type

    def __call__(self, x: Tensor) -> Any:
        """Take one step on `x`, which has no time axis. The output is the caller's to keep."""
        if not isinstance(x, Tensor) or (x.shape, x.dtype, x.device) != self._form:
            self._refuse(x)
        if torch.is_autocast_enabled(self._kind):  # The step has the dtypes of its example.
            with torch.autocast(self._kind, enabled=False):
                return self(x)
        self._x.copy_(x.detach() if x.requires_grad else x)
        phase = self._phase
        for call in phase.calls:
            call()
        self._phase = phase.other
        if (structure := self._step.structure) is None:
            return phase.outputs[0].clone()
        return structure([*map(Tensor.clone, phase.outputs)])

    def _refuse(self, x: object) -> NoReturn:
        if not isinstance(x, Tensor):
            raise TypeError(f"a step must be a tensor, but got a {type(x).__name__}. Convert it.")
        shape, dtype, device = self._form
        if x.shape != shape:
            raise ValueError(
                f"a step must have the shape {list(shape)}, as one step of the example has, but "
                f"got {list(x.shape)}. Give it no time axis. For another batch, make a new Stream."
            )
        raise (TypeError if x.dtype != dtype else ValueError)(
            f"a step must be {dtype} on {device}, as the example is, but got {x.dtype} on "
            f"{x.device}. Convert it with x.to({str(device)!r}, {dtype})."
        )

    @property
    def state(self) -> dict[str, Tensor]:
        """Copies of the states that the next step starts from. Assign such a dict to go back."""
        pairs = zip(self._step.states, self._phase.states, strict=True)
        return {state.name: tensor.clone() for state, tensor in pairs}

    @state.setter
    def state(self, given: Mapping[str, Tensor]) -> None:
        needed = {state.name: list(state.rest.shape) for state in self._step.states}
        items = given.items() if isinstance(given, Mapping) else [("", given)]
        found = {k: list(v.shape) if isinstance(v, Tensor) else type(v).__name__ for k, v in items}
        if found != needed:
            raise ValueError(
                f"the state must be a dict of tensors with the shapes {needed}, but got {found}. "
                "Assign what stream.state has returned."
            )
        self._assign([given[name].detach() for name in needed])

    def _assign(self, values: Sequence[Tensor]) -> None:
        """Fills the idle phase first, so that an error leaves the state as it was."""
        for tensor, value in zip(self._phase.other.states, values, strict=True):
            tensor.copy_(value)
        self._phase = self._phase.other

    def reset(self, mask: Tensor | None = None) -> None:
        """Return to rest. With a bool `mask` of the shape `[batch]`, only where that is true."""
        states, batch = self._step.states, len(self._x)
        if mask is None:
            return self._assign([state.rest for state in states])
        check_mask(mask, self._x)
        values, flags = [], mask.to(self._x.device)
        for state, now in zip(states, self._phase.states, strict=True):
            shape = [1] * now.dim()
            if state.samples is not None:
                shape[state.samples] = now.shape[state.samples]
            elif batch > 1:
                raise SnnError(
                    f"this stream cannot reset only some samples, since they meet in its state "
                    f"{state.name!r}, or before that. Reset it with no mask."
                )
            own = flags.repeat_interleave(max(shape, default=1) // batch).view(shape)
            values.append(torch.where(own, state.rest, now))
        return self._assign(values)

    def to_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write one step as an ONNX file. It needs `pip install "snncore[onnx]"`.

        The file's inputs are `x`, and then the states, with the names and order of `state`. Its
        outputs are `y` (or `y0`, `y1`, ...), and then each state's next value, as `next.NAME`.
        """
        states, count = self.state, len(self._step.outputs)
        outputs = [f"y{place}" for place in range(count)] if count > 1 else ["y"]
        with torch.no_grad():
            torch.onnx.export(
                _Exported(self._step).eval(),
                (self._x.clone(), *states.values()),
                os.fspath(path),
                input_names=["x", *states],
                output_names=[*outputs, *(f"next.{name}" for name in states)],
                dynamo=True,
                external_data=False,
                verbose=False,
            )

    def __deepcopy__(self, _: object = None) -> Self:
        """A stream that goes on from the same state, by itself."""
        other = object.__new__(type(self))
        with torch.inference_mode(False), torch.no_grad():
            with torch.random.fork_rng([self._x.device] * self._x.is_cuda):
                other._bind(self._step, self._x)
            other._assign(self._phase.states)
        return other

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Stream is bound to this process's memory, and cannot be pickled. Save the model and "
            "stream.state, or call stream.to_onnx(path)."
        )


class _Exported(nn.Module):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step = step

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(Tensor.clone, self.step(*tensors)))  # Each then has a name of its own.


def _check_arguments(model: Model, example: object) -> None:
    if not isinstance(model, OverTime):
        check_module("model", model)
    check_unwrapped(owner_of(model), "Stream")
    if not isinstance(example, Tensor) or example.layout != torch.strided:
        raise TypeError(f"example must be a dense tensor, but got {example!r:.80}")
    if example.dim() < 2 or not example.numel():
        raise ValueError(
            f"example must be [T, batch, ...] with at least one step and one sample, but has the "
            f"shape {list(example.shape)}. Give one step a time axis with x[None]."
        )
