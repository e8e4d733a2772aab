"""A tensor whose values are computed only if something reads them.

A neuron looks through it, at the BatchNorm input that it stands for. To all else it is an ordinary
tensor that passes gradients on, so a branch that the example run missed still trains correctly.
"""

import copy
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from snncore import _torch
from snncore.errors import SnnError
from snncore.memory import saved
from snncore.nn.layer import Run
from snncore.ops import batch_norm
from snncore.ops.norm_kernel import NotFused
from snncore.runtime.autograd import last_derivative
from snncore.runtime.call import Normalization

_T = TypeVar("_T")
BYPASSED = (
    "an optimized model has fused this tensor away, so its own gradient is incomplete. The "
    "parameters' and the inputs' gradients are right. To get this one, call optimize again with "
    "example inputs that take this branch, and with channels_last=False."
)
REVEALS = "_snncore_reveals"  # On the storage of a revealed tensor: the values that it holds.
_requires_grad = operator.attrgetter("requires_grad")


class OutputUses:
    """What became of one output of a BatchNorm."""

    def __init__(self, norm_key: int | None = None, *, is_example: bool = False) -> None:
        self.norm_key = norm_key  # Which BatchNorm's it is. See `mode.norm_keys`.
        self.readers: list[str] = []
        self.neurons: list[nn.Module] = []
        self.is_pooled = False
        self.is_example = is_example


class DeferredValues:
    """The values that a deferred tensor and its views share."""

    values: Tensor | None = None
    has_moved = False  # The shape or the strides of one of its tensors have changed in place.
    is_bypassed = False  # A layer took the inputs directly, so its gradient skips this tensor.

    def __init__(self, x: Tensor, norm: Normalization | None, uses: OutputUses) -> None:
        """The values are `x` after `norm`, or a contiguous copy of `x` if `norm` is None."""
        self.inputs: tuple[Tensor, ...] = (x, norm.weight, norm.bias) if norm else (x,)
        self.uses, self._norm = uses, norm
        self.versions = _versions(self.inputs)
        self.needs_gradient = True in map(_requires_grad, self.inputs)

    def misses_gradient(self) -> bool:
        """Whether some gradient skips this tensor."""
        return self.is_bypassed and self.needs_gradient

    def read(self, reader: str) -> Tensor:
        if self.values is None:
            with torch.no_grad(), _torch.no_torch_function():
                _check_unchanged(self.inputs, self.versions)
                self.uses.readers.append(reader)
                x = self.inputs[0]
                self.values = batch_norm.output(x, self._norm) if self._norm else x.contiguous()
            self.inputs = ()
        return self.values


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(_torch.version, tensors))
    except RuntimeError:  # An inference tensor has none.
        return list(map(_torch.known_version, tensors))


def _check_unchanged(tensors: Sequence[Tensor], versions: list[int]) -> None:
    if _versions(tensors) != versions:
        raise SnnError(
            "the input or weight of a fused BatchNorm has been modified by an inplace operation "
            "before its last use. Write that operation out of place."
        )


class Source(NamedTuple):
    """A deferred tensor equals `tensor` after `norm`, while nothing has read any of `chain`."""

    tensor: Tensor
    norm: Normalization | None  # None for a copy that only changes the layout.
    channel_stride: int
    chain: tuple[DeferredValues, ...]

    def bypass(self) -> Tensor:
        """`tensor`, for a layer that takes it in the deferred tensor's place."""
        for pending in self.chain:
            pending.is_bypassed = True
        return self.tensor

    def along_its_axis(self) -> Normalization | None:
        """The normalisation for the rearranged tensor, if its channels are still one axis."""
        if (norm := self.norm) is not None:
            (channels,), shape, strides = norm.mean.shape, self.tensor.shape, self.tensor.stride()
            for axis in range(1, len(shape)):
                if shape[axis] == channels and (
                    strides[axis] == self.channel_stride or channels == 1
                ):
                    return Normalization(*norm[:5], axis)
        return None


def _on_values(name: str) -> Callable[..., Any]:
    """Makes a method run on the computed values, for one that skips torch's dispatcher."""

    def method(self: "Deferred", *args: Any, **kwargs: Any) -> Any:
        return getattr(self.read(name), name)(*args, **kwargs)

    return method


def _watching(name: str) -> Callable[..., Any]:
    """Wraps a method that asks for the tensor's gradient, so that no layer bypasses the tensor."""

    def method(self: "Deferred", *args: Any) -> Any:
        # The example run only finds out what to leave unfused.
        if self.pending.misses_gradient() and not self.pending.uses.is_example:
            raise SnnError(f"{name} comes too late: {BYPASSED}")
        self.read(name)
        return getattr(Tensor, name)(self, *args)

    return method


class Deferred(Tensor):
    """A tensor with a shape and strides, but no memory until its values are read."""

    pending: DeferredValues
    # Set only if every operation since the BatchNorm is known to preserve values and gradients.
    source: Source | None = None

    @staticmethod
    def like(x: Tensor, strides: Sequence[int] | None, pending: DeferredValues) -> "Deferred":
        deferred: Deferred = _torch.make_wrapper_subclass(
            Deferred, x.shape, strides, dtype=x.dtype, device=x.device
        )
        deferred.pending = pending
        return deferred

    def read(self, reader: str) -> Tensor:
        """The tensor's values, computed if need be, outside autograd."""
        with _torch.no_torch_function():
            values = self.pending.read(reader)
            return values.as_strided(self.shape, self.stride(), self.storage_offset())

    def look_through(self) -> Source | None:
        if (source := self.source) is None:
            return None
        for pending in source.chain:
            if pending.values is not None or _versions(pending.inputs) != pending.versions:
                return None
        # This tensor may have been made under no_grad, or detached since.
        is_attached = (
            self.grad_fn is not None if source.chain[0].needs_gradient else not self.requires_grad
        )
        return source if is_attached or not torch.is_grad_enabled() else None

    def rearranged(self, view: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """`view(self, ...)` without the slow `__torch_dispatch__`. `view` must not copy."""
        with _torch.no_torch_dispatch():
            deferred = view(self, *args, **kwargs).as_subclass(Deferred)
        deferred.pending = self.pending
        return deferred

    __torch_function__ = _torch.disabled_torch_function

    @classmethod
    @_torch.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_view = func.is_view and func is not torch.ops.aten.view.dtype
        if is_view and _torch.can_decompose(func):  # Only inference mode passes composite views.
            return func.decompose(*args, **kwargs)
        if (is_view or torch.Tag.inplace_view in func.tags) and isinstance(args[0], Deferred):
            with _torch.no_torch_dispatch():
                views = func(*args, **kwargs)
                if isinstance(views, Tensor):
                    return args[0]._adopt(views)
                return [args[0]._adopt(view) for view in views]
        reader = func.overloadpacket.__name__
        args, kwargs = _torch.tree_map_only(
            Deferred, lambda tensor: tensor.read(reader), (args, kwargs)
        )
        return func(*args, **kwargs)

    def _adopt(self, view: Tensor) -> "Deferred":
        if view is self:  # Its shape has changed in place.
            self.source, self.pending.has_moved = None, True
            return self
        deferred: Deferred = _torch.make_subclass(Deferred, view)
        deferred.pending = self.pending
        return deferred

    data_ptr, untyped_storage = _on_values("data_ptr"), _on_values("untyped_storage")
    numpy, tolist, __dlpack__ = _on_values("numpy"), _on_values("tolist"), _on_values("__dlpack__")
    __deepcopy__, __reduce_ex__ = _on_values("__deepcopy__"), _on_values("__reduce_ex__")
    __repr__, __format__ = _on_values("__repr__"), _on_values("__format__")  # type: ignore[assignment]
    register_hook, retain_grad = _watching("register_hook"), _watching("retain_grad")

    @property
    def data(self) -> Tensor:
        return self.read("data")

    @data.setter
    def data(self, values: Tensor) -> None:
        self.read("data")
        shaped = Deferred.like(values, values.stride(), self.pending)
        Tensor.data.__set__(self, shaped)  # type: ignore[attr-defined]
        self.pending = copy.copy(self.pending)
        self.pending.values = values.new_empty_strided(values.shape, values.stride()).copy_(
            values.detach()
        )


def defer_output(x: Tensor, norm: Normalization, uses: OutputUses) -> Deferred:
    """BatchNorm's output for the dense `x`, as a deferred tensor."""
    deferred: Deferred = _normalize(x, norm.weight, norm.bias, norm, uses)
    deferred.source = Source(x, norm, x.stride(norm.axis), (deferred.pending,))
    return deferred


def defer_contiguous(x: Tensor, source: Source | None, uses: OutputUses) -> Deferred:
    """A deferred `x.contiguous()`. If `x` is itself deferred, `source` is its source."""
    deferred: Deferred = _contiguous(x, source.chain[0].uses if source else uses)
    source = source or Source(x, None, 0, ())
    deferred.source = source._replace(chain=(*source.chain, deferred.pending))
    return deferred


def reveal(deferred: Deferred, reader: str) -> Tensor:
    """An ordinary tensor with the deferred one's values, which passes its gradient on."""
    with _torch.no_torch_function():
        revealed: Tensor = _Reveal.apply(deferred, reader)
        hash(values := weakref.ref(deferred.pending))  # It can then be a key after its death.
        setattr(revealed.untyped_storage(), REVEALS, values)
    return revealed


def run_normalized(run: Run[_T], x: Tensor, others: Sequence[Tensor], norm: Normalization) -> _T:
    """Runs a neuron with `x` after `norm` as its first input, in one kernel if it can."""
    try:
        return saved.saving_only(x, run, (x, *others), norm)
    except NotFused:
        pass
    return run((reveal(defer_output(x.clone(), norm, OutputUses()), ""), *others), None)


class _Normalize(torch.autograd.Function):
    """The autograd node of a deferred BatchNorm output.

    It avoids `save_for_backward`, whose hooks would copy the inputs for a node that rarely runs.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, norm: Any, uses: OutputUses) -> Tensor:
        pending = DeferredValues(x, norm, uses)
        ctx.inputs, ctx.norm, ctx.versions = pending.inputs, norm, pending.versions
        return Deferred.like(x, x.stride(), pending)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        def launch(tensors: Sequence[Any], numbers: Sequence[float]) -> Sequence[Tensor]:
            return batch_norm.gradients(tensors[1], ctx.norm, tensors[0])

        if (inputs := ctx.inputs) is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Pass retain_graph=True."
            )
        _check_unchanged(inputs, ctx.versions)
        if not _torch.backward_keeps_graph():
            ctx.inputs = None
        return *last_derivative(launch, (incoming, *inputs)), None, None


_normalize = _torch.unchecked_apply(_Normalize)


class _Contiguous(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, uses: OutputUses) -> Tensor:
        return Deferred.like(x, None, DeferredValues(x, None, uses))

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        return incoming, None


_contiguous = _torch.unchecked_apply(_Contiguous)


class _Reveal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, deferred: Deferred, reader: str) -> Tensor:
        return deferred.read(reader).detach()

    backward = _Contiguous.backward
