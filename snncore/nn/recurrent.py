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
from snncore.nn.derived import refresh_derived
from snncore.nn.hooked_steps import HOOKED, has_hooks, through_hooks
from snncore.nn.layer import SpikingLayer
from snncore.nn.neuron import Neuron, take_one_step
from snncore.program.fields import Results
from snncore.runtime.call import Call
from snncore.runtime.checks import check_input
from snncore.runtime.copies import own_copy
from snncore.runtime.fx import as_leaf, has_proxy
from snncore.runtime.onnx import without_default
from snncore.runtime.recurrent import checks
from snncore.runtime.recurrent.checks import FEEDBACK
from snncore.runtime.recurrent.dispatch import checked, run_recurrent
from snncore.runtime.recurrent.explanation import RecurrentChoice, explain_call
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
            checks.check_one_step(inputs[0], self.size)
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
        call, results = self._run(as_inputs(x), lengths, given, binding.record_names(record), True)
        return name_results(call.step, results)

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
        return checks.fed_inputs(self.into, binding.input_names(neuron._step, neuron._input_count))

    def _connected(self, weight: Tensor) -> Tensor:
        if self.self_connections or weight.dim() != 2 or weight.shape[0] % self.size:
            return weight  # A call's own check reports a wrong shape.
        diagonal = torch.eye(self.size, dtype=torch.bool, device=weight.device)
        blocks: Tensor = weight.unflatten(0, (-1, self.size))
        return blocks.masked_fill(diagonal, 0).flatten(0, 1)

    def _bind(
        self,
        inputs: Sequence[Tensor],
        lengths: Tensor | None,
        given: Mapping[str, Value],
        record: tuple[str, ...],
        final_state: bool,
    ) -> tuple[Call, Tensor, tuple[int, ...]]:
        """The arguments of `run_recurrent`."""
        neuron, weight, into = self.neuron, self.weight, self._fed_inputs()
        _check_neuron(neuron)
        check_input(inputs[0] if inputs else inputs, int(neuron.batch_first))
        checks.check_size(inputs[0], self.size, weight, neuron.batch_first)
        own = {name: value for name, value in given.items() if name != FEEDBACK}
        template, tensors = neuron._prepare_call(inputs, lengths, own, record, final_state)
        # The neuron carries the feedback too, so that any way to reset it resets both.
        starts = {**(neuron._carried_after_reset() if neuron.stateful else {}), **given}
        feedback = (starts.get(FEEDBACK, 0.0), FEEDBACK not in given)
        return *checked(template.fill(tensors), self._connected(weight), into, *feedback), into

    def _run(self, *arguments: Any) -> tuple[Call, Results[Tensor]]:
        neuron = self.neuron
        refresh_derived(neuron)
        call, weight, into = self._bind(*arguments)
        if has_hooks(neuron):
            call, results = _run_through_hooks(neuron, call, weight, into)
        else:
            results = run_recurrent(call, weight, into)
        if neuron._keeps_a_copy and not is_compiling():
            results = results._replace(output=own_copy(results.output))
        if neuron.stateful:
            neuron._carry(results.states)
            neuron._carried[FEEDBACK] = results.states[-1]
        if (probe := self._snncore_probe) is not None:
            self._observe(call, results.output)
            output = results.output.transpose(0, 1) if neuron.batch_first else results.output
            probe.observe_feedback(weight, output, call.operands.states[-1], call.operands.lengths)
        return call, results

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
        return explain_call(choice, *self._bind(inputs, None, {}, (), self.neuron.stateful))

    def extra_repr(self) -> str:
        shown = [f"size={self.size}", *["self_connections=False"] * (not self.self_connections)]
        return ", ".join(shown + [f"into={self.into!r}"] * (self.into is not None))

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _PICKLE_VERSION, "module": super().__getstate__()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("this recurrent layer was saved", state["version"], _PICKLE_VERSION)
        super().__setstate__(state["module"])


@_torch.outside_graphs
def _run_through_hooks(
    neuron: Neuron, call: Call, weight: Tensor, into: Sequence[int]
) -> tuple[Call, Results[Tensor]]:
    warn_once(
        f"a Recurrent takes one step at a time, which is slow, since {HOOKED}. For speed, put "
        "the hook on the Recurrent, or constrain a parameter with torch.nn.utils.parametrize."
    )
    call = through_hooks(neuron, call)
    return call, run_recurrent(call, weight, into)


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
    checks.check_state_names(neuron._initial)
