"""`Recurrent`, a layer of neurons that feed their output back to each other."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx import Proxy

from snncore import _torch
from snncore.backends.selection import Preference, warn_once
from snncore.errors import SnnError, check_format
from snncore.frontend import binding
from snncore.functional import Result, as_inputs, name_results
from snncore.memory.watching import current_mode
from snncore.nn.carrying import take_one_step
from snncore.nn.delays import Delay, Filter
from snncore.nn.derived import refresh_derived
from snncore.nn.hooked_steps import HOOKED, has_hooks, through_hooks
from snncore.nn.layer import SpikingLayer
from snncore.nn.neuron import Neuron
from snncore.nn.next_step import only_runs, recurrent_step
from snncore.program.fields import Results
from snncore.runtime.call import Call, TracedStep
from snncore.runtime.call_cache import CallTemplate, as_template
from snncore.runtime.checks import check_input
from snncore.runtime.copies import own_copy
from snncore.runtime.dispatch import run_program
from snncore.runtime.explanation import RecurrentChoice, explain_call
from snncore.runtime.feedback import (
    FEEDBACK,
    Feedback,
    check_state_names,
    fed_inputs,
    feedback_taps,
    product_weight,
    shape_of_x,
)
from snncore.runtime.feedback_history import FeedbackHistory, history_of
from snncore.runtime.fx import as_leaf, has_proxy
from snncore.runtime.onnx import without_default
from snncore.runtime.values import Value

_PICKLE_VERSION = 2  # It adds `delay`. A layer with none is written as version 1.


def _of_the_neuron(name: str) -> Any:
    return property(
        lambda self: getattr(self.neuron, name),
        lambda self, value: setattr(self.neuron, name, value),
        doc=f"The neuron's `{name}`.",
    )


class Recurrent(SpikingLayer):
    """A layer whose neuron gets `x[t] + output[t - 1] @ weight.T`, for `x` of `[T, batch, size]`.

    Args:
        neuron: Any `Neuron`. The layer follows its `batch_first`, `stateful` and `backend`.
        size: The number of neurons.
        self_connections: If false, the weight's diagonal counts as 0 and gets no gradient.
        into: The names of the step's inputs that get feedback, by default the first. For K names
            the weight is `[K * size, size]`, in that order.
        delay: A `Delay` or a `Filter` that the output passes before the weight. The layer still
            returns the neuron's own output.

    Example:
        >>> layer = snncore.Recurrent(snncore.LIF(), 8)
        >>> layer(torch.randn(5, 2, 8)).shape  # [T, batch, size]
        torch.Size([5, 2, 8])
    """

    neuron: Neuron
    delay: Delay | Filter | None
    batch_first = _of_the_neuron("batch_first")
    stateful = _of_the_neuron("stateful")
    backend = _of_the_neuron("backend")

    def __init__(
        self,
        neuron: Neuron,
        size: int,
        *,
        self_connections: bool = True,
        into: str | Sequence[str] | None = None,
        delay: Delay | Filter | None = None,
    ) -> None:
        super().__init__()
        _check_neuron(neuron)
        if not isinstance(size, int) or isinstance(size, bool):
            raise TypeError(f"size must be the number of neurons, but got {size!r:.80}")
        if size < 1:
            raise ValueError(f"size must be at least 1, but got {size}")
        if self_connections not in (True, False):
            raise TypeError(
                f"self_connections must be True or False, but got {self_connections!r:.80}"
            )
        self.neuron, self.size, self.self_connections = neuron, size, self_connections
        self.into = tuple(into) if isinstance(into, list) else into
        self.weight = nn.Parameter(torch.empty(len(self._fed_inputs()) * size, size))
        _check_delay(delay, size)
        if delay is not None or not hasattr(self, "delay"):
            self.delay = delay
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Make the weight orthogonal again, less any diagonal that does not count."""
        if "weight" not in _torch.own_parameters(self):
            raise SnnError(
                "this layer's weight is computed, as by pruning or a parametrization, so a reset "
                "would be lost. Reset it before you apply that, or initialize its source."
            )
        with torch.no_grad():
            start = torch.empty_like(self.weight, dtype=torch.float32)
            self.weight.copy_(self._connected(nn.init.orthogonal_(start)))

    def forward(self, x: Tensor, *inputs: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Return the output, with the shape and dtype of `x`. The arguments are a neuron's."""
        if isinstance(x, Proxy):
            return as_leaf(Recurrent.forward, self, x)(*inputs, lengths=lengths)
        inputs = inputs and without_default(inputs)
        return self._run((x, *inputs), lengths, {}, (), self.neuron.stateful)[1].output

    def forward_step(self, *inputs: Tensor) -> Tensor:
        """Take one time step of a stateful layer, on inputs that have no time axis."""
        if len(inputs) == 1 and type(inputs[0]) is Tensor and only_runs(self, Recurrent.forward):
            is_plain = only_runs(neuron := _torch.own_children(self)["neuron"], Neuron.forward)
            if is_plain and (output := recurrent_step(self, neuron, inputs[0])) is not None:
                return output
        if inputs and isinstance(inputs[0], Tensor):
            _check_one_step(inputs[0], self.size)
        return take_one_step(self, self.neuron, inputs)

    def scan(
        self,
        x: Tensor | tuple[Tensor, ...],
        state: Mapping[str, Value] | None = None,
        record: Iterable[str] = (),
        *,
        lengths: Tensor | None = None,
    ) -> Result:
        """As `Neuron.scan`, with one more state: `feedback`, the last output.

        With a `delay` of K taps it is the last K, as `[batch, size, K]` with the oldest first.
        """
        if has_proxy(x):
            return as_leaf(Recurrent.scan, self, x)(state, record, lengths=lengths)
        refresh_derived(self)
        given = binding.given_states((*self.neuron._initial, FEEDBACK), state)
        record = binding.record_names(record)
        return name_results(*self._run(as_inputs(x), lengths, given, record, True))

    @property
    def carried_state(self) -> Mapping[str, Tensor]:
        """Copies of the states that the next call starts from, with `feedback` among them."""
        return self.neuron.carried_state

    def reset(self, mask: Tensor | None = None) -> None:
        """Forget the carried state, or with a bool `mask`, that of the samples where it is true."""
        self.neuron.reset(*([] if mask is None else [mask]))

    def detach(self) -> None:
        """Keep the carried state, but let no gradient flow back into earlier calls."""
        self.neuron.detach()

    def _input_names(self) -> tuple[str, ...]:
        return binding.input_names(self.neuron._step, self.neuron._input_count)

    def _fed_inputs(self) -> tuple[int, ...]:
        return fed_inputs(self.into, self._input_names())

    def _connected(self, weight: Tensor) -> Tensor:
        if self.self_connections or weight.dim() != 2 or weight.shape[0] % self.size:
            return weight  # A call's own check reports a wrong shape.
        diagonal = torch.eye(self.size, dtype=torch.bool, device=weight.device)
        blocks: Tensor = weight.unflatten(0, (-1, self.size))
        return blocks.masked_fill(diagonal, 0).flatten(0, 1)

    def _feedback_delay(self) -> Delay | Filter | None:
        """A user's subclass may have a meaning of its own for the name `delay`."""
        if isinstance(delay := self.delay, (Delay, Filter)):
            return delay
        _check_delay(delay if type(self) is Recurrent else None, self.size)
        return None

    def _feedback(self, x: Tensor, weight: Tensor) -> Feedback:
        """Checks that the weight fits `x`, and returns it as the product takes it."""
        into, batch_first = self._fed_inputs(), self.neuron.batch_first
        _check_size(x, self.size, weight, batch_first)
        weight = product_weight(self._connected(weight), x, len(into), batch_first)
        if (delay := self._feedback_delay()) is None:
            return Feedback(weight, into)
        refresh_derived(delay)
        _check_delay(delay, self.size)
        taps = delay.taps.to("meta") if weight.is_meta else delay.taps
        return Feedback(weight, into, feedback_taps(taps, x, batch_first))

    def _bind(
        self,
        inputs: Sequence[Tensor],
        lengths: Tensor | None,
        given: Mapping[str, Value],
        record: tuple[str, ...],
        final_state: bool,
    ) -> tuple[CallTemplate, list[Tensor], FeedbackHistory | None]:
        """Returns the arguments of `run_program`, and the history that goes with any taps."""
        _check_neuron(neuron := self.neuron)
        check_input(inputs[0] if inputs else inputs, int(neuron.batch_first))
        feedback, history = self._feedback(inputs[0], self.weight), None
        if feedback.taps is not None:
            starts = neuron._with_carried(given) if neuron.stateful else given
            history = history_of(feedback, starts, inputs[0], neuron.batch_first, neuron.backend)
            inputs = history.added_to(inputs, self._input_names())
        call = neuron._prepare_call(inputs, lengths, given, record, final_state, feedback)
        return *call, history

    def _run(self, *arguments: Any) -> tuple[TracedStep, Results[Tensor]]:
        neuron = self.neuron
        refresh_derived(neuron)
        template, tensors, history = self._bind(*arguments)
        if has_hooks(neuron):
            template, results = _run_through_hooks(neuron, template.fill(tensors))
        elif template.cache is not None and _torch.has_function_mode() and (mode := current_mode()):
            results = mode.run_unseen(run_program, template, tensors)
        else:
            results = run_program(template, tensors)
        if neuron._keeps_a_copy and not is_compiling():
            results = results._replace(output=own_copy(results.output))
        if history is not None and template.options.final_state:
            results = history.ending(results, arguments[1])
        if neuron.stateful:
            # The neuron carries the feedback too, so that any way to reset it resets both.
            neuron._carry(results.states)
            neuron._carried[FEEDBACK] = results.states[-1]
        if (probe := self._snncore_probe) is not None:
            self._observe(call := template.fill(tensors), results.output)
            output = results.output.transpose(0, 1) if neuron.batch_first else results.output
            last, lengths = call.operands.states[-1], call.operands.lengths
            if history is None:
                probe.observe_feedback(tensors[-1], output, last, lengths)
            else:
                probe.observe("weight", tensors[-1])
                with torch.no_grad():
                    sent = history.sent(output)
                probe.observe("feedback", sent, lengths)
        return template.step, results

    def _preference(self) -> Preference:
        return self.neuron._preference()

    def _forget(self) -> None:
        """`snncore.reset` reaches the neuron too, which carries all the state."""

    def _prepare_masked_reset(self, mask: Tensor) -> Callable[[], None]:
        return self._forget

    def _explain(self, x: Tensor) -> RecurrentChoice:
        choice, inputs = self.neuron._explain(x), (x,) * self.neuron._input_count
        if has_hooks(self.neuron):
            return RecurrentChoice(choice.backend, choice.refused, "loop", HOOKED)
        template, tensors, _ = self._bind(inputs, None, {}, (), self.neuron.stateful)
        return explain_call(choice, template.fill(tensors))

    def extra_repr(self) -> str:
        shown = [f"size={self.size}", *["self_connections=False"] * (not self.self_connections)]
        return ", ".join(shown + [f"into={self.into!r}"] * (self.into is not None))

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": 1 if self._feedback_delay() is None else _PICKLE_VERSION,
            "module": super().__getstate__(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("this recurrent layer was saved", state["version"], _PICKLE_VERSION)
        super().__setstate__(state["module"])
        if not hasattr(self, "delay"):
            self.delay = None


@_torch.outside_graphs
def _run_through_hooks(neuron: Neuron, call: Call) -> tuple[CallTemplate, Results[Tensor]]:
    warn_once(
        f"a Recurrent takes one step at a time, which is slow, since {HOOKED}. For speed, put "
        "the hook on the Recurrent, or constrain a parameter with torch.nn.utils.parametrize."
    )
    template, tensors = as_template(*through_hooks(neuron, call))
    return template, run_program(template, tensors)


@_torch.outside_jit_trace
def _check_size(x: Tensor, size: int, weight: Tensor, batch_first: bool) -> None:
    if x.dim() == 3 and x.shape[2] != size:
        raise ValueError(
            f"x has the shape {list(x.shape)}, but must be {shape_of_x(batch_first)} with a size "
            f"of {size}, since the layer's weight has the shape {list(weight.shape)}. Put "
            f"nn.Linear({x.shape[2]}, {size}) before the layer."
        )


@_torch.outside_jit_trace
def _check_one_step(x: Tensor, size: int) -> None:
    if x.dim() != 2 or x.shape[1] != size:
        raise ValueError(
            f"one step of x has the shape {list(x.shape)}, but must be [batch, {size}]. Give one "
            "sample a batch axis with unsqueeze, and call the layer itself on a sequence."
        )


@_torch.outside_jit_trace
def _check_delay(delay: object, size: int) -> None:
    if delay is None:
        return
    if not isinstance(delay, (Delay, Filter)):
        raise TypeError(
            f"delay must be a snncore.Delay or a snncore.Filter, but got {delay!r:.80}. For a "
            f"delay of up to 10 steps for each neuron, pass snncore.Delay({size}, 10)."
        )
    if type(delay).forward is not Filter.forward or "forward" in delay.__dict__:
        raise TypeError(
            f"this {type(delay).__name__} has a forward of its own, which Recurrent would skip. "
            "Move what it does into its property `taps`."
        )
    if isinstance(delay, Delay):
        shape = list(delay.delay.shape)
        fits = shape[-1:] == [size]
    else:
        shape = list(delay.taps.shape[1:])
        fits = shape[-1:] in ([], [1], [size])
    if not fits:
        raise ValueError(
            f"the delay has the size {shape}, but its layer has {size} neurons. Build it with that "
            f"size, as in snncore.Delay({size}, max_delay), or give a Filter taps of [K, {size}]."
        )


def _check_neuron(neuron: object) -> None:
    if not isinstance(neuron, Neuron):
        raise TypeError(
            f"neuron must be a snncore.Neuron, such as snncore.LIF(), but got {neuron!r:.80}. For "
            "a class, pass an instance. Wrap a step function in snncore.Neuron. For a NormNeuron, "
            "pass its neuron, and put its BatchNorm before the Recurrent."
        )
    if type(neuron).forward is not Neuron.forward or "forward" in neuron.__dict__:
        raise TypeError(
            f"this {type(neuron).__name__} has a forward of its own, which Recurrent would skip. "
            "Move what it does into the step, or around the Recurrent."
        )
    check_state_names(neuron._initial)
