"""Joins the two passes to autograd in eager mode, where a torch.library op costs too much."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.layout import geometry
from snncore.errors import SnnError
from snncore.memory.changes import change_check
from snncore.program.program import Program
from snncore.runtime.batched import for_each_member, is_batched
from snncore.runtime.call import TracedStep
from snncore.runtime.copies import copies_if_traced
from snncore.runtime.launch import Launch
from snncore.runtime.naming import describe

SPENT_STATE = (
    "A stateful neuron's state leads back into its earlier calls. After each backward, call "
    "snncore.reset(model), or the neuron's detach() to keep its state."
)
_CURES = {
    "a second time": SPENT_STATE,
    "inplace operation": (
        "A neuron keeps its input for backward, and a recurrent layer its output. After it has "
        "run, write `x = x + y`, and not `x += y`. Or use snncore.compile, which copies an input "
        "or an output that may change."
    ),
}


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def call_before_backward(function: Callable[[], None] | None, results: Iterable[Any]) -> None:
    for node in _nodes_of(results) if function else ():
        node.register_prehook(lambda _: function())  # type: ignore[misc]


def follow_late_reads(step: TracedStep, results: Iterable[Any]) -> None:
    """Makes a kernel's own node look, before backward, for a slope that has changed."""
    if step.rederive is None:
        return call_before_backward(step.before_backward, results)
    for node in _nodes_of(results):
        node.rederive = step.rederive


def rederived_text(ctx: Any, text: str) -> str:
    """The program for a node's backward pass, given that of its forward pass."""
    program = ctx.rederive() if hasattr(ctx, "rederive") else None
    return program.with_formats(Program.load(text).step.formats).text if program else text


def _nodes_of(results: Iterable[Any]) -> set[Any]:
    return {each.grad_fn for each in results if isinstance(each, Tensor)} - {None}


def nodes_behind(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Each node of autograd's graph that a backward pass from those tensors can reach, once."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [earlier for earlier, _ in node.next_functions]


def save_tensors(ctx: Any, *tensors: Tensor | None, is_exported: bool = False) -> None:
    """`ctx.save_for_backward`, for `saved_tensors` to read."""
    if is_exported:
        tensors = copies_if_traced(tensors)
    ctx.save_for_backward(*tensors)
    _check_for_changes(ctx, tensors)


def _check_for_changes(ctx: Any, tensors: Sequence[Tensor | None]) -> None:
    """Where torch cannot tell of a change under hooks, the node saves copies."""
    ctx.change_check = change_check(tensors)
    if _torch.CHANGE_CHECK.missing:
        with torch.enable_grad():
            ctx.to_save = tuple(each if each is None else each.clone() for each in ctx.to_save)


def saved_tensors(ctx: Any) -> tuple[Any, ...]:
    """`ctx.saved_tensors`, with the likely cure added when they are freed or changed."""
    try:
        saved: tuple[Any, ...] = ctx.saved_tensors
        if ctx.change_check:
            ctx.change_check.verify(saved)
    except RuntimeError as error:
        for symptom, cure in _CURES.items():
            if symptom in str(error):
                owner = ctx.bound[-1] if hasattr(ctx, "bound") else None
                named = f" The layer is {describe(layer)}." if owner and (layer := owner()) else ""
                raise RuntimeError(f"{error}\n{cure}{named}") from None
        raise
    return saved


def refuse_second_derivative(ctx: Any, *gradients: Any) -> Any:
    raise SnnError(
        "fused kernels have no second derivative. Run this call eagerly with backend='reference', "
        "or inside snncore.use_backend('reference')."
    )


@_torch.with_direct_backward
class _Scan(torch.autograd.Function):
    """The node of every eager call. After the tensors comes a tuple: kernel, numbers and layer."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        tensors = inputs[:-1]
        kernel, numbers, _ = ctx.bound = inputs[-1]
        flat, count = kernel.launch(tensors, numbers), kernel.returned_count
        # Nobody else can reach the parameters' copies, so they skip autograd's checks for changes.
        if kernel.take_snapshots:
            tensors, ctx.params, ctx.originals = kernel.take_snapshots(tensors)
        if kernel.chooses_saved:
            ctx.to_save = tensors = kernel.saved(tensors, flat)
        else:
            ctx.to_save = tensors + flat[count:]
        if kernel.inert:
            ctx.mark_non_differentiable(*map(flat.__getitem__, kernel.inert))
        # The rest of what save_tensors and set_materialize_grads do, without their calls.
        ctx.rederive = ctx.change_check = None
        ctx.materialize_grads = False
        if _torch.may_have_saved_tensor_hooks():
            _check_for_changes(ctx, tensors)
        return flat[:count]

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        (kernel, numbers, _), saved = ctx.bound, saved_tensors(ctx)
        if ctx.rederive and (program := ctx.rederive()):
            kernel = kernel.with_program(program)
        tensors = varying = saved + incoming
        if kernel.take_snapshots:
            tensors = tensors[: kernel.first_param] + ctx.params + tensors[kernel.first_param :]
        launch = None if torch.is_grad_enabled() else _launch_of(ctx, kernel, tensors, varying)
        if launch is None:
            return *_unusual_backward(ctx, kernel, tensors, numbers), None
        return *launch(tensors, numbers), None


def _unusual_backward(ctx: Any, kernel: Any, tensors: tuple[Any, ...], numbers: Any) -> Any:
    """Runs backward under create_graph=True, or for a batch of gradients."""

    def launch(given: Sequence[Any], numbers: Sequence[float]) -> Any:
        given = tuple(given[: len(tensors)])
        return _launch_of(ctx, kernel, given, given)(given, numbers)

    if all(each is None for each in tensors[-kernel.returned_count :]):
        return [None] * (len(ctx.needs_input_grad) - 1)
    # A second derivative by a parameter must find the node that raises.
    return last_derivative(launch, (*tensors, *getattr(ctx, "originals", ())), numbers)


def _launch_of(ctx: Any, kernel: Any, tensors: Sequence[Any], varying: Sequence[Any]) -> Any:
    """The backward launch for those tensors, or None if the gradients are batched.

    `varying` has those whose layout may differ from call to call: the gradients, and the saved
    tensors, since a hook may give one back in another layout.
    """
    key: tuple[Hashable, ...] = ()
    try:
        for tensor in varying:
            key += geometry(tensor)
    except RuntimeError:
        if is_batched(tensors):
            return None
        raise
    if (launch := kernel.backward_launches.get(key)) is None:
        saved, incoming = tensors[: -kernel.returned_count], tensors[-kernel.returned_count :]
        launch = kernel.bind_backward(saved, incoming, ctx.bound[1], ctx.needs_input_grad)
        kernel.backward_launches[key] = launch
    return launch


apply_scan = _torch.unchecked_apply(_Scan)  # No call under torch.func comes this far.


def last_derivative(launch: Launch, tensors: Sequence[Any], numbers: Sequence[float] = ()) -> Any:
    """Runs a backward pass that autograd cannot follow."""
    if is_batched(tensors):
        if torch.is_grad_enabled():  # torch would drop the node that raises later.
            refuse_second_derivative(None)
        return for_each_member(lambda member: launch(member, numbers), tensors)
    if torch.is_grad_enabled():
        return _LastDerivative.apply(launch, numbers, *tensors)
    return launch(tensors, numbers)


class _LastDerivative(torch.autograd.Function):
    """The backward pass under create_graph=True, whose results raise if they are differentiated.

    torch's once_differentiable would let them pass as constants when only `x` requires grad.
    """

    @staticmethod
    def forward(ctx: Any, launch: Launch, numbers: Sequence[float], *tensors: Any) -> Any:
        return launch(tensors, numbers)

    backward = staticmethod(refuse_second_derivative)
