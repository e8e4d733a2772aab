"""Joins the two passes to autograd in eager mode, where a torch.library op costs too much."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.contract import BITS, Backend, Request
from snncore.backends.formats import Dtypes, carries_gradient
from snncore.backends.layout import Layout
from snncore.backends.selection import choose
from snncore.errors import SnnError
from snncore.memory import origin
from snncore.program.graph import StepGraph
from snncore.runtime.launch import Launch
from snncore.runtime.launch_spec import Call
from snncore.runtime.passes import backward_pass, forward_pass, geometry_reader

SPENT_STATE = (
    "A stateful neuron's state leads back into its earlier calls. After each backward, call "
    "snncore.reset(model), or the neuron's detach() to keep its state."
)
_CURES = {
    "a second time": SPENT_STATE,
    "inplace operation": (
        "A neuron keeps its input and its parameters for backward. After it has run, write "
        "`x = x + y`, and not `x += y`."
    ),
}


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _inert_results(step: StepGraph, input_dtype: torch.dtype, final_state: bool) -> list[bool]:
    """For each of a call's results, whether its dtype rules out a gradient."""
    dtypes = Dtypes.of(step.formats, input_dtype)
    stored = [dtypes.spikes, *[dtypes.traces] * len(step.traces)]
    stored += [dtypes.arithmetic] * len(step.states) * final_state
    return [not carries_gradient(dtype) for dtype in stored]


class BoundKernel:
    """A call whose forward kernel is chosen. It serves any tensors like those it was made for."""

    def __init__(self, call: Call, tensors: Sequence[Tensor], final_state: bool) -> None:
        inert = _inert_results(call.program.step, call.dtype, final_state)
        # A forward-mode tangent must reach the Function, which refuses it, and not vanish.
        training = (needs_gradient(tensors) or _torch.in_forward_mode()) and not all(inert)
        self.marks = call.program.is_binary and origin.tracking() is not None
        if self.marks and _can_write_bits(call, tensors[0]):
            call = call._replace(with_bits=True)
            inert.append(True)
        self.call = call
        self.numbers = call.numbers
        self.launch, self.keeps = forward_pass(
            call, tensors, final_state=final_state, training=training
        )
        self.inert = [index - len(inert) for index, is_inert in enumerate(inert) if is_inert]
        self.backwards: dict[Hashable, Launch] = {}
        self._states_launch: Launch | None = None
        apply = _Scan.apply if _torch.in_functorch_transform() else _apply_directly
        self._apply = apply if training else None

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        results: Sequence[Tensor] = (
            self._apply(*tensors, self) if self._apply else self.launch(tensors, self.numbers)[1]
        )
        if self.keeps:
            results = results[1:]
        if self.call.with_bits:
            *results, bits = results
            origin.mark(results[0], bits)
        elif self.marks:
            origin.mark(results[0])
        return results

    def final_states(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Another forward pass, outside autograd, that writes nothing else."""
        if self._states_launch is None:
            call = self.call._replace(with_bits=False, states_only=True)
            shaped = self._shaped(tensors)
            self._states_launch = forward_pass(call, shaped, final_state=True, training=False)[0]
        states: Sequence[Tensor] = self._states_launch(tensors, self.numbers)[1]
        return states

    def _shaped(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The tensors as a job describes them."""
        return list(tensors)

    def backward(
        self, saved: Sequence[Tensor], incoming: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> Launch:
        return backward_pass(self.call, saved, incoming, wanted)


def chosen_backend(call: Call, device: torch.device) -> Backend:
    return choose(call.preference, Request(device, call.dtype, call.program.operations))


def _can_write_bits(call: Call, x: Tensor) -> bool:
    is_wanted = origin.tracking() == "bits" and not call.program.step.formats.spikes
    return (
        is_wanted and Layout(x).row % 8 == 0 and BITS in chosen_backend(call, x.device).operations
    )


def saved_tensors(ctx: Any) -> tuple[Any, ...]:
    """`ctx.saved_tensors`, with the likely cure added when they are freed or changed."""
    try:
        saved: tuple[Any, ...] = ctx.saved_tensors
    except RuntimeError as error:
        for symptom, cure in _CURES.items():
            if symptom in str(error):
                raise RuntimeError(f"{error}\n{cure}") from None
        raise
    return saved


def refuse_second_derivative(ctx: Any, *gradients: Any) -> Any:
    raise SnnError(
        "fused kernels have no second derivative. Run this call eagerly with backend='reference', "
        "or inside snncore.use_backend('reference')."
    )


class _Scan(torch.autograd.Function):
    """A copy of `x` that is kept in its place is a first output, so that it leads back to `x`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        """The inputs are the call's tensors, and then its route."""
        tensors, route = inputs[:-1], inputs[-1]
        checkpoints, results = route.launch(tensors, route.numbers)
        if route.keeps:
            tensors = (results[0], *tensors[1:])
        if route.inert:
            ctx.mark_non_differentiable(*(results[index] for index in route.inert))
        # A caller may leave a weak reference there, which costs far less than a hook.
        ctx.route, ctx.listener = route, None
        ctx.save_for_backward(*tensors, *checkpoints)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        route, saved = ctx.route, saved_tensors(ctx)
        if ctx.listener and (listener := ctx.listener()):
            listener.before_backward(route)
        if route.keeps:
            incoming = incoming[1:]
        if route.call.with_bits:
            incoming = incoming[:-1]
        # Saved-tensor hooks may give back another layout, so the saved tensors count too.
        tensors = saved + incoming
        key = geometry_reader(len(tensors))(tensors)
        launch = route.backwards.get(key)
        if launch is None:
            launch = route.backward(saved, incoming, ctx.needs_input_grad[:-1])
            route.backwards[key] = launch
        return *last_derivative(launch, tensors, route.numbers), None


_apply_directly = _torch.unchecked_apply(_Scan)


def last_derivative(launch: Launch, tensors: Sequence[Any], numbers: Sequence[float] = ()) -> Any:
    """Runs a backward pass that autograd cannot follow."""
    if torch.is_grad_enabled():
        return _LastDerivative.apply(launch, numbers, *tensors)
    return launch(tensors, numbers)


class _LastDerivative(torch.autograd.Function):
    """The backward pass under create_graph=True. Its results raise if they are differentiated.

    torch's once_differentiable would let them pass as constants when only `x` requires grad.
    """

    @staticmethod
    def forward(ctx: Any, launch: Launch, numbers: Sequence[float], *tensors: Any) -> Any:
        return launch(tensors, numbers)

    backward = staticmethod(refuse_second_derivative)
