"""`Neuron`, the nn.Module around a step function."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx import Proxy

from snncore._torch import has_function_mode
from snncore.backends import selection
from snncore.backends.formats import effective_formats
from snncore.errors import TraceError, check_format
from snncore.frontend import binding
from snncore.frontend.precision import Precision, check_precision, formats_of
from snncore.frontend.signature import as_mapping, check_names
from snncore.functional import Result, as_inputs, name_results
from snncore.memory.watching import current_mode
from snncore.nn.carrying import NOT_PICKLED, take_one_step
from snncore.nn.derived import refresh_derived
from snncore.nn.hooked_steps import running_step
from snncore.nn.layer import detached, explain_loop
from snncore.nn.layer_template import LayerTemplate
from snncore.nn.next_step import neuron_step, only_runs
from snncore.nn.state import INITIAL_PREFIX, StateOwner
from snncore.program.fields import Operands, Results
from snncore.program.program import Program
from snncore.program.trace import Step, name_of
from snncore.runtime.call import Call, Options, Values
from snncore.runtime.call_cache import CallTemplate, as_template
from snncore.runtime.checks import check_input, check_later_inputs
from snncore.runtime.copies import own_copy
from snncore.runtime.dispatch import run_program
from snncore.runtime.feedback import FEEDBACK, Feedback, tensors_of, with_feedback
from snncore.runtime.fx import as_leaf, has_proxy
from snncore.runtime.onnx import (
    refuse_carried_states,
    without_default,
)
from snncore.runtime.values import Value

# Version 2 adds "precision", 3 "inputs", and 4 "carried". A neuron is written in the lowest that
# can hold it.
_PICKLE_VERSION = 4
_OPTIONS = ("stateful", "batch_first", "backend")
_NOT_PICKLED = (
    *NOT_PICKLED,
    *("_templates", "_param_names", "_deleted", "_keeps_a_copy", "_moved_to"),
    *("_snncore_probe", "_may_be_stepped"),
)


class Neuron(StateOwner):
    """A layer of neurons that follow `step`, over the first axis of the input (see `scan`).

    Args:
        step: `step(*inputs, *states, **params)`, returning the output and then the new states.
        params: An `nn.Parameter` is learned, a plain tensor is a buffer, and a number is a
            constant that can be changed at no cost. Read and assign them through `self.params`.
        initial: Maps states to numbers, tensors or parameter names. Other states start at 0.
        stateful: Carry the state from each call to the next, until `reset()`.
        batch_first: Inputs, spikes and traces are `[batch, T, ...]`.
        backend: A backend's name, or several in order of preference, separated by commas.
        precision: Number formats for a low-precision experiment.
        inputs: How many of the step's positional arguments are inputs. The rest are states.

    Example:
        >>> def step(x, v, *, decay, fire=snncore.surrogate.ATan()):
        ...     spikes = fire(decay * v + x - 1)
        ...     return spikes, (decay * v + x) * (1 - spikes)
        >>> snncore.Neuron(step, {"decay": 0.9})(torch.randn(4, 2, 8)).shape  # [T, ...]
        torch.Size([4, 2, 8])
    """

    _own_step: ClassVar[Step | None] = None  # A built-in's step, which stays out of pickles.
    _may_be_stepped = False  # By a `Recurrent`, for the sake of its hooks.
    _step: Step
    _input_count: int
    _precision: Precision | None  # `precision`, unless the step has a parameter so named.
    _templates: dict[Hashable, Any]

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
        inputs: int = 1,
    ) -> None:
        super().__init__()
        self.stateful = stateful
        self.batch_first = batch_first
        self.backend = backend
        check_precision(precision)
        self._precision = precision
        if not isinstance(inputs, int) or isinstance(inputs, bool):
            raise TypeError(
                f"inputs must be the number of the step's inputs, such as 2, but got {inputs!r:.80}"
            )
        self._adopt(step, inputs, {}, dict.fromkeys(binding.state_names(step, inputs), 0.0))
        for name, value in binding.complete_params(step, params).items():
            self._assign_param(name, value)
        initial = as_mapping("initial", initial)
        check_names("initial", initial, "states", tuple(self._initial))
        for name, start in initial.items():
            self._set_initial(name, start)
        self._initial_state()
        # Trace now, so that a step that cannot be traced fails where the layer is made.
        binding.bind(step, inputs, self.params, ())

    def _adopt(
        self, step: Step, inputs: int, constants: dict[str, Any], initial: dict[str, Any]
    ) -> None:
        vars(self).update(_step=step, _input_count=inputs, _constants=constants, _initial=initial)
        vars(self).update(_param_names=binding.param_names(step), _carried={}, _templates={})

    def forward(self, x: Tensor, *inputs: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Return the spikes, with the shape, dtype and layout of `x`.

        `inputs` are the step's later inputs, which broadcast to `x`. `lengths` has the number of
        steps of each sample. After those its output is 0, and its state stays.
        """
        if isinstance(x, Proxy):
            return as_leaf(Neuron.forward, self, x)(*inputs, lengths=lengths)
        if self._may_be_stepped and (step := running_step(self)):
            return step(x, *inputs)
        inputs = inputs and without_default(inputs)
        template, tensors = self._prepare_call((x, *inputs), lengths, {}, (), self.stateful)
        return self._run_call(template, tensors).output

    def forward_step(self, *inputs: Tensor) -> Tensor:
        """Take one time step of a stateful layer, on inputs that have no time axis."""
        is_one = len(inputs) == 1 and type(inputs[0]) is Tensor and only_runs(self, Neuron.forward)
        if is_one and (output := neuron_step(self, inputs[0])) is not None:
            return output
        return take_one_step(self, self, inputs)

    def scan(
        self,
        x: Tensor | tuple[Tensor, ...],
        state: Mapping[str, Value] | None = None,
        record: Iterable[str] = (),
        *,
        lengths: Tensor | None = None,
    ) -> Result:
        """Return the spikes, the final state, and the traces that `record` names.

        `x` is the input, or a tuple of several. What `state` leaves out comes from the carried
        state if there is one, else from `initial`. `lengths` is as in `forward`.
        """
        if has_proxy(x):
            return as_leaf(Neuron.scan, self, x)(state, record, lengths=lengths)
        refresh_derived(self)
        given = {} if state is None else binding.given_states(self._initial, state)
        record = binding.record_names(record)
        template, tensors = self._prepare_call(as_inputs(x), lengths, given, record, True)
        return name_results(template.step, self._run_call(template, tensors))

    def _check_inputs(self, inputs: Sequence[Tensor]) -> None:
        check_later_inputs(binding.input_names(self._step, self._input_count), inputs)

    def _prepare_call(
        self,
        inputs: Sequence[Tensor],
        lengths: Tensor | None,
        given: Mapping[str, Value],
        record: tuple[str, ...],
        final_state: bool,
        feedback: Feedback | None = None,
    ) -> tuple[CallTemplate, list[Tensor]]:
        """Returns the arguments of `run_program`, which checks the tensors."""
        starts = self._with_carried(given) if self.stateful else given
        key: Hashable = (
            record,
            final_state,
            lengths is None,
            (len(starts), *given) if starts else None,
        )
        if feedback is not None:
            key = key, feedback.into, feedback.taps is None
        known = None if is_dynamo_compiling() else self._templates.get(key)
        tensors = [*inputs] if lengths is None else [*inputs, lengths]
        if known and known.gather(self, starts, tensors):
            return known.call, tensors if feedback is None else [*tensors, *tensors_of(feedback)]
        return self._bind_call(inputs, lengths, given, starts, record, final_state, feedback, key)

    @staticmethod
    def _key_after(carried: Mapping[str, Tensor]) -> Hashable:
        """That of the template for a plain call which goes on from those states."""
        return (), True, True, (len(carried),)

    def _bind_call(
        self,
        inputs: Sequence[Tensor],
        lengths: Tensor | None,
        given: Mapping[str, Value],
        starts: Mapping[str, Value],
        record: tuple[str, ...],
        final_state: bool,
        feedback: Feedback | None,
        key: Hashable,
    ) -> tuple[CallTemplate, list[Tensor]]:
        """`starts` has the `given` states and the carried ones."""
        refuse_carried_states()  # Also in the exporter's second try, which skips `scan_in_onnx`.
        params = {name: self._read_value(name) for name in self._param_names}
        step, values, holds = binding.bind(self._step, self._input_count, params, record)
        states = {name: starts.get(name, rest) for name, rest in self._initial_state().items()}
        names = enumerate(states if feedback is None else (*states, FEEDBACK))
        carried = tuple([at for at, name in names if name in starts and name not in given])
        formats = formats_of(self._precision)
        options = Options(final_state, self.backend, self.batch_first, formats, carried)
        operands = Operands(inputs, lengths, list(states.values()), values)
        if feedback is not None:
            last = starts.get(FEEDBACK, 0.0)
            step, operands, options = with_feedback(Call(step, operands, options), feedback, last)
        template, tensors = as_template(step, operands, options)
        if not is_compiling():
            template.owner = weakref.ref(self)
            self._keep_template(key, template, holds, operands, params, starts)
        return template, tensors

    def _keep_template(
        self,
        key: Hashable,
        template: CallTemplate,
        holds: Callable[[], bool] | None,
        operands: Values,
        params: Mapping[str, Any],
        starts: Mapping[str, Value],
    ) -> None:
        """Keeps the template, unless a number in it could change without an assignment."""
        changeable = [value for name, value in params.items() if name not in self._constants]
        if not all(isinstance(value, Tensor) for value in (*changeable, *starts.values())):
            return
        names = template.step.names
        states = [
            (name, None if name in starts else str(self._initial_source(name)))
            for name, value in zip(names.states, operands.states, strict=True)
            if isinstance(value, Tensor)
        ]
        sources = [
            name if name in params else value
            for name, value in zip(names.params, operands.params, strict=True)
            if isinstance(value, Tensor)
        ]
        if template.options.into:  # Each call brings its weight, and any taps.
            del sources[-1 - template.options.has_taps :]
        self._templates[key] = LayerTemplate(template, holds, params.values(), states, sources)

    def _run_call(self, template: CallTemplate, tensors: Sequence[Tensor]) -> Results[Tensor]:
        is_eager = template.cache is not None
        if self._keeps_a_copy and is_eager:
            tensors = [own_copy(tensors[0]), *tensors[1:]]
        if is_eager and has_function_mode() and (mode := current_mode()):
            results = mode.run_unseen(run_program, template, tensors)
        else:
            results = run_program(template, tensors)
        if self.stateful:
            self._carry(results.states)
        if self._snncore_probe is not None:
            self._observe(template.fill(tensors), results.output)
        return results

    def _drop_templates(self) -> None:
        self._templates = {}

    def _preference(self) -> selection.Preference:
        return selection.Preference.current(self.backend)

    def _explain(self, x: Tensor) -> selection.Choice:
        check_input(x, time_axis=int(self.batch_first))
        if reason := binding.bind(self._step, self._input_count, self.params, ()).step.loop_reason:
            return explain_loop(reason)
        return self._explain_program(program_of(self, x.dtype), x)

    def __getattr__(self, name: str) -> Any:
        if name == "precision" and name not in self._param_names:
            return self._precision
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "precision" and name not in self._param_names:
            # A user's subclass may have a meaning of its own for the name.
            if type(self).__module__.startswith("snncore."):
                check_precision(value)
            if isinstance(value, (Precision, type(None))) and name not in vars(self):
                name = "_precision"
        if name == "backend" and value is not None:
            selection.check_preference(value, "backend")
        if name in ("stateful", "batch_first") and value not in (True, False):
            raise TypeError(f"{name} must be True or False, but got {value!r:.80}")
        super().__setattr__(name, value)
        if name in _OPTIONS or name.startswith((INITIAL_PREFIX, "_precision")):
            self._drop_templates()

    def extra_repr(self) -> str:
        shown = [] if self._own_step else [name_of(self._step)]
        for name, value in self.params.items():
            is_tensor = isinstance(value, Tensor)
            text = f"{type(value).__name__}{list(value.shape)}" if is_tensor else repr(value)
            shown.append(f"{name}={text}")
        options = {name: vars(self)[name] for name in _OPTIONS} | {"precision": self._precision}
        options["inputs"] = self._input_count > 1 and self._input_count
        return ", ".join(shown + [f"{name}={value!r}" for name, value in options.items() if value])

    def __getstate__(self) -> dict[str, Any]:
        module = super().__getstate__()
        for name in (*_NOT_PICKLED, "_precision"):
            module.pop(name, None)
        step, inputs = module.pop("_step"), module.pop("_input_count")
        carried = {} if self._has_dropped_state else detached(self._carried_after_reset())
        return {
            **({"carried": carried} if carried else {}),
            "version": 4 if carried else 3 if inputs > 1 else 2 if self._precision else 1,
            "inputs": inputs,
            "precision": self._precision,
            "step": None if self._own_step else step,
            "constants": module.pop("_constants"),
            "initial": module.pop("_initial"),
            "module": module,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("this neuron was saved", state["version"], _PICKLE_VERSION)
        super().__setstate__(state["module"])
        step: Any = self._own_step or state["step"]
        self._adopt(step, state.get("inputs", 1), state["constants"], state["initial"])
        self._precision, self._carried = state.get("precision"), state.get("carried", {})


def program_of(layer: Neuron, input_dtype: torch.dtype) -> Program:
    step = binding.bind(layer._step, layer._input_count, layer.params, ()).step
    if step.loop_reason:
        raise TraceError(f"{name_of(layer._step)} has no kernels: {step.loop_reason}")
    formats = effective_formats(formats_of(layer._precision), input_dtype)
    return Program.load(step.text).with_formats(formats)
