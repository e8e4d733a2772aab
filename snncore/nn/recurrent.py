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
from snncore.nn.derived import refresh_derived
from snncore.nn.hooked_steps import HOOKED, has_hooks, through_hooks
from snncore.nn.layer import SpikingLayer
from snncore.nn.neuron import Neuron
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
    product_weight,
    shape_of_x,
)
from snncore.runtime.fx import as_leaf, has_proxy
from snncore.runtime.onnx import without_default
from snncore.runtime.values import Value

_PICKLE_VERSION = 1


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

    Example:
        >>> layer = snncore.Recurrent(snncore.LIF(), 8)
        >>> layer(torch.randn(5, 2, 8)).shape  # [T, batch, size]
        torch.Size([5, 2, 8])
    """

    neuron: Neuron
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
        """As `Neuron.scan`, with one more state: `feedback`, the last output."""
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

    def _fed_inputs(self) -> tuple[int, ...]:
        neuron = self.neuron
        return fed_inputs(self.into, binding.input_names(neuron._step, neuron._input_count))

    def _connected(self, weight: Tensor) -> Tensor:
        if self.self_connections or weight.dim() != 2 or weight.shape[0] % self.size:
            return weight  # A call's own check reports a wrong shape.
        diagonal = torch.eye(self.size, dtype=torch.bool, device=weight.device)
        blocks: Tensor = weight.unflatten(0, (-1, self.size))
        return blocks.masked_fill(diagonal, 0).flatten(0, 1)

    def _feedback(self, x: Tensor, weight: Tensor) -> Feedback:
        """Checks that the weight fits `x`, and returns it as the product takes it."""
        into, batch_first = self._fed_inputs(), self.neuron.batch_first
        _check_size(x, self.size, weight, batch_first)
        return Feedback(product_weight(self._connected(weight), x, len(into), batch_first), into)

    def _bind(
        self,
        inputs: Sequence[Tensor],
        lengths: Tensor | None,
        given: Mapping[str, Value],
        record: tuple[str, ...],
        final_state: bool,
    ) -> tuple[CallTemplate, list[Tensor]]:
        """Returns the arguments of `run_program`."""
        _check_neuron(neuron := self.neuron)
        check_input(inputs[0] if inputs else inputs, int(neuron.batch_first))
        feedback = self._feedback(inputs[0], self.weight)
        return neuron._prepare_call(inputs, lengths, given, record, final_state, feedback)

    def _run(self, *arguments: Any) -> tuple[TracedStep, Results[Tensor]]:
        neuron = self.neuron
        refresh_derived(neuron)
        template, tensors = self._bind(*arguments)
        if has_hooks(neuron):
            template, results = _run_through_hooks(neuron, template.fill(tensors))
        elif template.cache is not None and _torch.has_function_mode() and (mode := current_mode()):
            results = mode.run_unseen(run_program, template, tensors)
        else:
            results = run_program(template, tensors)
        if neuron._keeps_a_copy and not is_compiling():
            results = results._replace(output=own_copy(results.output))
        if neuron.stateful:
            # The neuron carries the feedback too, so that any way to reset it resets both.
            neuron._carry(results.states)
            neuron._carried[FEEDBACK] = results.states[-1]
        if (probe := self._snncore_probe) is not None:
            self._observe(call := template.fill(tensors), results.output)
            output = results.output.transpose(0, 1) if neuron.batch_first else results.output
            last, lengths = call.operands.states[-1], call.operands.lengths
            probe.observe_feedback(tensors[-1], output, last, lengths)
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
        template, tensors = self._bind(inputs, None, {}, (), self.neuron.stateful)
        return explain_call(choice, template.fill(tensors))

    def extra_repr(self) -> str:
        shown = [f"size={self.size}", *["self_connections=False"] * (not self.self_connections)]
        return ", ".join(shown + [f"into={self.into!r}"] * (self.into is not None))

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _PICKLE_VERSION, "module": super().__getstate__()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("this recurrent layer was saved", state["version"], _PICKLE_VERSION)
        super().__setstate__(state["module"])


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
