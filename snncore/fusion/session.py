"""One call of a fusing model. It sees the torch functions that the model calls, and swaps a few."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import functional
from torch.utils._pytree import tree_any_only, tree_map_only

from snncore.backends.contract import DTYPES, Request
from snncore.backends.selection import Preference, first_accepting
from snncore.fusion import calls, layouts
from snncore.fusion.batch_norm import BatchNormCall
from snncore.fusion.deferred import (
    Deferred,
    Pending,
    Source,
    Trail,
    defer_contiguous,
    defer_output,
    reveal,
)
from snncore.host import Host, current_host
from snncore.memory import origin, pooling
from snncore.memory.saved import foreign_hook
from snncore.modules import Neuron
from snncore.normalization import Normalization, NotFused, why_in_turn

_T = TypeVar("_T")
_Function = Callable[..., Any]
_share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
KEPT = "code that keeps or returns it"


def is_transformed() -> bool:
    """Whether a compiler, a tracer or a transform follows the model, and must see it as it is."""
    return is_compiling() or (
        torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def why_not_fused(neuron: Neuron, device: torch.device, dtype: torch.dtype) -> str | None:
    request = Request(device, dtype, frozenset())
    backend = first_accepting(Preference.current(neuron.backend), request)
    return why_in_turn(backend, dtype, neuron._precision) if backend else "no backend accepts it"


class Session(Host):
    """`neurons` has the neuron after each BatchNorm that may fuse, under its `norm_keys`."""

    def __init__(self, neurons: Mapping[int, Neuron], *, channels_last: bool = False) -> None:
        super().__init__()
        self._neurons, self._channels_last = neurons, channels_last
        self._has_converted = False
        self._deferred: list[weakref.ref[Pending]] = []

    def run(self, forward: Callable[[], _T]) -> _T:
        with _outside_host():
            self._surroundings = _surroundings()
            try:
                with self:
                    outputs = forward()
                if tree_any_only(Tensor, self._needs_handing_over, outputs):
                    outputs = tree_map_only(Tensor, self._hand_over, outputs)
            finally:
                self._deferred, left = [], self._deferred
            # Nothing will watch their inputs any more.
            for pending in filter(None, (reference() for reference in left)):
                pending.read(KEPT)
        return outputs

    def _needs_handing_over(self, output: Tensor) -> bool:
        return type(output) is Deferred or (
            self._has_converted and layouts.is_channels_last(output)
        )

    def _hand_over(self, output: Tensor) -> Tensor:
        output = reveal(output, KEPT) if type(output) is Deferred else output
        return output.contiguous() if self._needs_handing_over(output) else output

    def is_recomputed(self) -> bool:
        """Checkpointing runs a part again outside the session, and needs the same saved tensors."""
        return _surroundings() != self._surroundings or is_transformed()

    def __torch_function__(
        self, func: _Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        if args and (handler := _HANDLERS.get(func)):
            return handler(self, func, *args, **kwargs)
        if self._deferred and (written := calls.written_in_place(func, args, kwargs)) is not None:
            self._read_before_writing(written)
        return func(*args, **kwargs)

    def _watch(self, deferred: Deferred) -> Deferred:
        self._deferred = [reference for reference in self._deferred if reference()]
        self._deferred.append(weakref.ref(deferred.pending))
        return deferred

    def _read_before_writing(self, written: Any) -> None:
        for pending in filter(None, (reference() for reference in self._deferred)):
            if not isinstance(written, Tensor) or any(
                _share_memory(written, tensor) for tensor in pending.inputs
            ):
                pending.read("an in-place change to what it is computed from")

    def _source(self, x: Any) -> Source | None:
        return x.look_through() if type(x) is Deferred and not self.is_recomputed() else None

    def _uncopied(self, x: Any) -> Any:
        source = self._source(x)
        return source.tensor if source and source.norm is None else x

    def _is_ours(self, x: Any) -> bool:
        is_plain = type(x) is Tensor and x.dtype in DTYPES and x.layout == torch.strided
        return is_plain and not x.is_nested and not self.is_recomputed()

    def trail_for(self, call: BatchNormCall) -> tuple[Trail, Preference] | None:
        """None leaves this BatchNorm to torch."""
        x, known_by = call.input, call.weight if call.running_mean is None else call.running_mean
        neuron = self._neurons.get(id(known_by))
        if neuron is None or not self._is_ours(x) or why_not_fused(neuron, x.device, x.dtype):
            return None
        return (Trail(), Preference.current(neuron.backend)) if call.is_ordinary() else None

    def _batch_norm(self, func: _Function, x: Any, *args: Any, **kwargs: Any) -> Any:
        call = BatchNormCall(self._uncopied(x), *args, **kwargs)
        if (found := self.trail_for(call)) is None:
            return func(*call)
        trail, preference = found
        return self._watch(defer_output(call.input, call.measure(preference), trail))

    def _rearrange(self, func: _Function, x: Any, *args: Any, **kwargs: Any) -> Any:
        source = self._source(x)
        result = _view_or_copy(func, x, *args, **kwargs)
        is_tracked = type(result) is Deferred and result.requires_grad == x.requires_grad
        if source and is_tracked and result is not x:
            tensor = _view_or_copy(func, source.tensor, *args, **kwargs)
            if source.norm is None or _share_memory(tensor, source.tensor):
                result.source = source._replace(tensor=tensor)
        return result

    def _contiguous(self, func: _Function, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not args and not kwargs and not x.is_contiguous():
            source = self._source(x)
            if source or (self._has_converted and self._is_ours(x) and layouts.is_channels_last(x)):
                return self._watch(defer_contiguous(x, source))
        return func(x, *args, **kwargs)

    def _layout_blind(self, func: _Function, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs and self._deferred:
            self._read_before_writing(kwargs["out"])
        return func(*map(self._uncopied, args), **kwargs)

    def _watch_gradient(self, func: _Function, x: Any, *args: Any, **kwargs: Any) -> Any:
        if type(x) is Deferred:
            x.read(func.__name__)
        return func(x, *args, **kwargs)

    def _convolve(self, func: _Function, x: Any, *args: Any, **kwargs: Any) -> Any:
        x = self._uncopied(x)
        is_converted = self._channels_last and self._is_ours(x) and x.dim() == 4
        if is_converted and x.stride(1) != 1 and layouts.channels_last_pays(x):
            self._has_converted, spikes = True, origin.tracking() and origin.identify(x)
            x = x.to(layouts.convolution_dtype(x), memory_format=torch.channels_last)
            if spikes:
                origin.mark(x)
        return func(x, *args, **kwargs)

    def _max_pool(self, func: _Function, x: Any, *args: Any, **kwargs: Any) -> Any:
        axes, source = calls.POOLED_AXES[func], self._source(x)
        tensor, norm = (source.tensor, _along_its_axis(source)) if source else (x, None)
        is_possible = self._is_ours(tensor) and (source is None or source.norm is None or norm)
        window = calls.read_window(axes, *args, **kwargs) if is_possible else None
        if window is None or tensor.dim() != axes + 2 or (norm and norm.axis != 1):
            return func(self._uncopied(x), *args, **kwargs)
        tensor = tensor.unsqueeze(2) if axes == 1 else tensor
        if (pool := pooling.find_pool(tensor, window)) is None:
            return func(self._uncopied(x), *args, **kwargs)
        if not (source and norm):
            pooled = pooling.max_pool(pool, tensor)
            return pooled.squeeze(2) if axes == 1 else pooled
        pooled, norm = pooling.max_pool_normalized(pool, tensor, norm)
        trail = source.chain[0].trail
        trail.is_pooled = True
        return self._watch(defer_output(pooled.squeeze(2) if axes == 1 else pooled, norm, trail))

    def call_neuron(
        self, neuron: Neuron, run: Callable[[Tensor, Normalization | None], _T], x: Tensor
    ) -> _T:
        with _outside_host():
            source = self._source(x)
            if source is None:
                return run(x, None)
            tensor, norm = source.tensor, _along_its_axis(source)
            if source.norm is None:
                return run(tensor, None)
            if norm is None or norm.axis <= neuron.batch_first:
                return run(x, None)
            source.chain[0].trail.neurons.append(neuron)
            try:
                results = run(tensor, norm)
            except NotFused:
                results = run(reveal(defer_output(tensor, norm, Trail()), ""), None)
            if len(source.chain) > 1 and not self._has_converted:  # The model asked for a layout.
                results = tree_map_only(Tensor, Tensor.contiguous, results)
            return results


def norm_keys(norm: nn.Module) -> list[int]:
    """torch's function is not told its module, so a BatchNorm is known by a tensor of its own."""
    running_mean, weight = norm._buffers.get("running_mean"), norm._parameters.get("weight")
    return [id(tensor) for tensor in (running_mean, weight) if tensor is not None] or [id(None)]


def is_hooked(*modules: nn.Module) -> bool:
    """Whether a hook would be given what goes into or comes out of one of them."""
    return bool(nn.modules.module._has_any_global_hook()) or any(
        m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
        for m in modules
    )


def _along_its_axis(source: Source) -> Normalization | None:
    """The normalisation for the rearranged tensor, if its channels are still one axis."""
    norm, tensor = source.norm, source.tensor
    if norm is None:
        return None
    channels = len(norm.mean)
    for axis in range(1, tensor.dim()):
        is_there = channels == 1 or tensor.stride(axis) == source.channel_stride
        if tensor.shape[axis] == channels and is_there:
            return norm._replace(axis=axis)
    return None


def _view_or_copy(func: _Function, *args: Any, **kwargs: Any) -> Any:
    """The model's `view` may rely on a layout that the session has changed."""
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if func not in calls.STRICT_VIEWS or "view size is not compatible" not in str(error):
            raise
    return calls.STRICT_VIEWS[func](*args, *kwargs.values())


def _surroundings() -> tuple[object, bool]:
    # Checkpointing brings hooks for saved tensors, or a Function, in which tangents are off.
    return foreign_hook(), torch._C._is_fwd_grad_enabled()


@contextlib.contextmanager
def _outside_host() -> Iterator[None]:
    """snncore's own use of torch needs no watching."""
    host = current_host() and torch._C._pop_torch_function_stack()
    try:
        yield
    finally:
        if host:
            torch._C._push_on_torch_function_stack(host)


_HANDLERS: dict[_Function, _Function] = {
    **dict.fromkeys((*calls.REARRANGING, *calls.STRICT_VIEWS), Session._rearrange),
    **dict.fromkeys(calls.LAYOUT_BLIND, Session._layout_blind),
    **dict.fromkeys(calls.GRADIENT_WATCHERS, Session._watch_gradient),
    **dict.fromkeys(calls.POOLED_AXES, Session._max_pool),
    functional.batch_norm: Session._batch_norm,
    functional.conv2d: Session._convolve,
    Tensor.contiguous: Session._contiguous,
}
