"""`Neuron`, the nn.Module around a step function."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from snncore import _torch
from snncore.backends import selection
from snncore.errors import SnnError
from snncore.frontend import binding
from snncore.frontend.precision import Precision, check_precision, format_names
from snncore.functional import (
    Result,
    explain_call,
    is_exporting,
    name_results,
    override_state,
    record_names,
    run,
)
from snncore.nn import parameters
from snncore.nn.call_cache import Shortcuts
from snncore.nn.layer import SpikingLayer, current_interceptor
from snncore.program.program import Program
from snncore.program.trace import Step, name_of
from snncore.runtime.autograd import BoundKernel
from snncore.runtime.checks import check_format, check_input, check_module
from snncore.runtime.normalization import Normalization
from snncore.runtime.spike import Surrogate
from snncore.runtime.values import Value, as_operand, check_value

_PICKLE_VERSION = 2  # It adds "precision". A neuron that has none is still written as version 1.
_INITIAL_PREFIX = "initial_"
_has_mode = _torch.has_function_mode
_OPTIONS = ("stateful", "batch_first", "backend")


class Neuron(SpikingLayer):
    """A layer of neurons that follow `step`, over the first axis of the input (see `scan`).

    Args:
        step: `step(x, *states, **params)`, returning the output and then the new states.
        params: An `nn.Parameter` is learned, a plain tensor is a buffer, and a number is a
            constant that can be changed at no cost. Read and assign them through `self.params`.
        initial: Maps states to numbers, tensors or parameter names. Other states start at 0.
        stateful: Carry the state from each call to the next, until `reset()`.
        batch_first: Inputs, spikes and traces are `[batch, T, ...]`.
        backend: A backend's name, or several in order of preference, separated by commas.
        precision: Number formats for a low-precision experiment.
    """

    _own_step: ClassVar[Step | None] = None  # A built-in's step, which stays out of pickles.

    def __init__(
        self,
        step: Step,
        params: Mapping[str, Any] | None = None,
        *,
        initial: Mapping[str, Value | str] | None = None,
        stateful: bool = False,
        batch_first: bool = False,
        backend: str | None = None,
        precision: Precision | None = None,
    ) -> None:
        super().__init__()
        self.stateful = stateful
        self.batch_first = batch_first
        self.backend = backend
        check_precision(precision)
        self._precision = precision
        self._adopt(step, {}, dict.fromkeys(binding.state_names(step), 0.0))
        for name, value in binding.complete_params(step, params).items():
            parameters.assign(self, name, value)
        initial = binding.as_mapping("initial", initial)
        binding.check_names("initial", initial, "states", tuple(self._initial))
        for name, start in initial.items():
            self._set_initial(name, start)
        self._initial_state()
        # Trace now, so that a step that cannot be traced fails where the layer is made.
        binding.program_for(step, binding.split(self.params, []), ())

    def _adopt(self, step: Step, constants: dict[str, Any], initial: dict[str, Any]) -> None:
        vars(self).update(_step=step, _constants=constants, _initial=initial, _carried={})
        vars(self).update(_param_names=binding.param_names(step))

    _step: Step
    _shortcuts: Shortcuts | None = None
    _precision: Precision | None  # `precision`, unless the step has a parameter so named.
    _constants: dict[str, Any]
    _initial: dict[str, float | str | None]  # None: it is a tensor, stored under _INITIAL_PREFIX.
    _carried: dict[str, Tensor]
    _param_names: tuple[str, ...]

    def _set_initial(self, name: str, start: Value | str) -> None:
        if isinstance(start, str):
            binding.check_names(f"initial[{name!r}]", {start: 0}, "parameters", self._param_names)
            self._initial[name] = start
            return
        check_value(f"initial[{name!r}]", start)
        self._initial[name] = None if isinstance(start, Tensor) else float(start)
        if isinstance(start, nn.Parameter):
            self.register_parameter(_INITIAL_PREFIX + name, start)
        elif isinstance(start, Tensor):
            self.register_buffer(_INITIAL_PREFIX + name, start)

    def _check_param(self, name: str, value: Any) -> None:
        """A subclass's own limits on a value that is being assigned."""

    @property
    def params(self) -> parameters.Parameters:
        """The step's parameters, to read and assign by name."""
        return parameters.Parameters(self)

    def forward(self, x: Tensor) -> Tensor:
        """Return the spikes, with the shape, dtype and layout of `x`."""
        if not is_compiling() and _has_mode() and (host := current_interceptor()):
            return host.call_neuron(self, self._forward, x)
        return self._forward(x, None)

    def _forward(self, x: Tensor, norm: Normalization | None) -> Tensor:
        stateful = self.stateful
        if not is_compiling() and (shortcuts := self._shortcuts):
            state = self._with_carried(None) if stateful else None
            if results := shortcuts.run(self, x, state, () if stateful else None, norm):
                if stateful:
                    vars(self)["_carried"] = dict(zip(self._initial, results[1:], strict=True))
                return results[0]
        return self._run(x, None, (), norm, final_state=stateful).spikes

    def scan(
        self, x: Tensor, state: Mapping[str, Value] | None = None, record: Iterable[str] = ()
    ) -> Result:
        """Return the spikes, the final state, and the traces that `record` names.

        What `state` leaves out comes from the carried state if there is one, else from `initial`.
        """
        state, record = binding.as_mapping("state", state), record_names(record)
        if not is_compiling() and _has_mode() and (host := current_interceptor()):
            return host.call_neuron(self, functools.partial(self._scan, state, record), x)
        return self._scan(state, record, x, None)

    def _scan(
        self,
        state: Mapping[str, Value],
        record: tuple[str, ...],
        x: Tensor,
        norm: Normalization | None,
    ) -> Result:
        if not is_compiling() and (shortcuts := self._shortcuts):
            given = self._with_carried(state) if self.stateful else state
            if results := shortcuts.run(self, x, given, record, norm):
                return self._carry(name_results(results, record, self._initial))
        return self._run(x, state, record, norm, final_state=True)

    def reset(self) -> None:
        """Forget the carried state, so that the next call starts from `initial`."""
        self._carried = {}

    def detach(self) -> None:
        """Keep the carried state, but let no gradient flow back into earlier calls."""
        self._carried = {name: value.detach() for name, value in self._carried.items()}

    def _forget(self) -> None:
        self.reset()

    def _preference(self) -> selection.Preference:
        return selection.Preference.current(self.backend)

    def _explain(self, x: Tensor) -> selection.Choice:
        check_input(x, time_axis=int(self.batch_first))
        return explain_call(program_of(self, x.dtype), x, self.backend)

    def _run(
        self,
        x: Tensor,
        state: Mapping[str, Value] | None,
        record: tuple[str, ...],
        norm: Normalization | None,
        final_state: bool,
    ) -> Result:
        check_input(x, time_axis=int(self.batch_first))
        inputs = x.transpose(0, 1) if self.batch_first else x
        if self.stateful:
            self._check_carried(state or {}, inputs)
            state = self._with_carried(state)

        def add_shortcut(route: BoundKernel) -> None:
            # A state that was given may broadcast. Its route must not serve a stale carried one.
            shapes = (getattr(value, "shape", None) for value in (state or {}).values())
            if self.stateful and any(shape != inputs.shape[1:] for shape in shapes):
                return
            shortcuts = self._shortcuts = self._shortcuts or Shortcuts(self.batch_first)
            shortcuts.add(self, x, state, record if final_state else None, norm, route)

        result = run(
            self._step,
            inputs,
            {name: parameters.read(self, name) for name in self._param_names},
            override_state(self._initial_state(), state),
            record,
            self.backend,
            self._precision,
            final_state=final_state,
            on_route=add_shortcut,
            norm=norm,
        )
        if self.batch_first:
            traces = {name: trace.transpose(0, 1) for name, trace in result.traces.items()}
            result = Result(result.spikes.transpose(0, 1), result.state, traces)
        return self._carry(result)

    def _carry(self, result: Result) -> Result:
        if self.stateful:
            self._carried = dict(result.state)
        return result

    def _with_carried(self, given: Mapping[str, Value] | None) -> Mapping[str, Value]:
        if not is_compiling() and _torch.in_backward():
            raise _cannot_follow("torch.utils.checkpoint")
        return {**self._carried, **given} if given else self._carried

    def _check_carried(self, given: Mapping[str, Value], x: Tensor) -> None:
        if is_exporting():
            raise _cannot_follow("torch.export")
        for name, value in self._carried.items():
            if name not in given and (value.shape != x.shape[1:] or value.device != x.device):
                raise ValueError(
                    f"this stateful neuron carries a state of shape {list(value.shape)} on "
                    f"{value.device} from its last call, but one time step of x is "
                    f"{list(x.shape[1:])} on {x.device}. Call snncore.reset(model) between "
                    "sequences."
                )

    def _start_names(self) -> dict[str, str | None]:
        """The name of the tensor that each state starts from, or None for a number."""
        names: dict[str, str | None] = dict.fromkeys(self._initial)
        for name, start in self._initial.items():
            if start is None:
                names[name] = _INITIAL_PREFIX + name
            elif isinstance(start, str) and torch.is_tensor(parameters.read(self, start)):
                names[name] = start
        return names

    def _initial_state(self) -> dict[str, Value]:
        state = {}
        start: Any
        for name, start in self._initial.items():
            if start is None:
                start = getattr(self, _INITIAL_PREFIX + name)
            elif isinstance(start, str):
                start = parameters.read(self, start)
            if not isinstance(start, float):  # A parameter that is None (a soft reset) gives 0.
                start = 0.0 if start is None else as_operand(f"initial[{name!r}]", start)
            state[name] = start
        return state

    def __getattr__(self, name: str) -> Any:
        constants = vars(self).get("_constants", ())
        if name == "precision" and name not in vars(self).get("_param_names", ()):
            return self._precision
        return constants[name] if name in constants else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "precision" and name not in vars(self).get("_param_names", ()):
            # A user's subclass may have a meaning of its own for the name.
            if type(self).__module__ == "snncore":
                check_precision(value)
            if isinstance(value, Precision | None) and name not in vars(self):
                name = "_precision"
        if name in _OPTIONS or name.startswith((_INITIAL_PREFIX, "_precision")):
            self._shortcuts = None
        if name == "backend" and value is not None:
            selection.check_preference(value, "backend")
        if name in ("stateful", "batch_first") and value not in (True, False):
            raise TypeError(f"{name} must be True or False, but got {value!r:.80}")
        if name not in vars(self).get("_param_names", ()):
            super().__setattr__(name, value)
        elif (name in vars(self) or hasattr(type(self), name)) and not isinstance(value, Tensor):
            object.__setattr__(self, name, value)  # Such as `training`, beside a namesake.
        elif isinstance(value, Tensor) and parameters.is_assigned_by_torch(self, name):
            parameters.swap(self, name, value)
        else:
            parameters.assign(self, name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def follow(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            moved = fn(value)
            return moved if moved.dtype == value.dtype else value.to(moved.device)

        # A surrogate is no module, so its tensors would stay behind on the old device.
        for value in self._constants.values():
            if isinstance(value, Surrogate):
                Surrogate.__setstate__(value, value._map_values(follow)._attributes())
        super()._apply(fn, recurse)
        return self

    def extra_repr(self) -> str:
        shown = [] if self._own_step else [name_of(self._step)]
        for name, value in self.params.items():
            is_tensor = isinstance(value, Tensor)
            text = f"{type(value).__name__}{list(value.shape)}" if is_tensor else repr(value)
            shown.append(f"{name}={text}")
        options = {name: vars(self)[name] for name in _OPTIONS} | {"precision": self._precision}
        return ", ".join(shown + [f"{name}={value!r}" for name, value in options.items() if value])

    def __getstate__(self) -> dict[str, Any]:
        module = super().__getstate__()
        for running in ("_carried", "_param_names", "_shortcuts", "_precision"):
            module.pop(running, None)
        step, constants, initial = map(module.pop, ("_step", "_constants", "_initial"))
        return {
            "version": _PICKLE_VERSION if self._precision else 1,
            "precision": self._precision,
            "step": None if self._own_step else step,
            "constants": constants,
            "initial": initial,
            "module": module,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("this neuron was saved", state["version"], _PICKLE_VERSION)
        super().__setstate__(state["module"])
        step: Any = self._own_step or state["step"]
        self._adopt(step, state["constants"], state["initial"])
        self._precision = state.get("precision")


def _cannot_follow(tool: str) -> SnnError:
    return SnnError(
        f"{tool} cannot follow the state that a stateful neuron carries. Use stateful=False, and "
        "pass the state in and out through scan()."
    )


def reset(model: nn.Module) -> None:
    """Reset every stateful neuron in `model`, at any depth."""
    check_module("model", model)
    for module in model.modules():
        if isinstance(module, SpikingLayer):
            module._forget()


def program_of(layer: Neuron, input_dtype: torch.dtype) -> Program:
    formats = format_names(layer._precision, input_dtype)
    return binding.program_for(layer._step, binding.split(layer.params, []), (), formats)


def explain(layer: SpikingLayer, x: Tensor) -> selection.Choice:
    """Say which backend `layer(x)` gets, as `.backend`, and why others refuse, as `.refused`."""
    if not isinstance(layer, SpikingLayer):
        raise TypeError(f"layer must be a snncore.Neuron, but got a {type(layer).__name__}")
    return layer._explain(x)
