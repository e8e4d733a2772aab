"""The mode that an optimized model runs under. It sees each torch function, and replaces a few.

All of this runs for every layer of every step, often on a CPU that can barely feed its GPU.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from snncore import _torch
from snncore.backends.contract import DTYPES
from snncore.backends.layout import memory_format
from snncore.compiler import calls, escapes
from snncore.compiler.deferred import (
    Deferred,
    OutputUses,
    Source,
    defer_contiguous,
    defer_output,
    run_normalized,
)
from snncore.compiler.model_call import ModelCall
from snncore.memory import origin, saved
from snncore.memory.watching import UNVERSIONED
from snncore.nn.layer import Run, SpikingLayer
from snncore.ops import layouts, pooling
from snncore.ops.batch_norm import BatchNormCall, Measure
from snncore.ops.conditions import layer_unfused_reason, must_run_plain

_T = TypeVar("_T")
_Function = Callable[..., Any]


class FusionMode(ModelCall):
    """The mode for one call. `neurons` maps each fusable BatchNorm's `norm_keys` to its neuron."""

    def __init__(
        self, model: nn.Module, neurons: Mapping[int, SpikingLayer], *, channels_last: bool
    ) -> None:
        super().__init__(model)
        self._neurons, self._channels_last = neurons, channels_last

    def wants_channels_last(self, x: Tensor) -> bool:
        return layouts.channels_last_pays(x)

    def is_recomputed(self) -> bool:
        """Whether the running code may run again outside this mode, and so must stay unfused.

        Checkpointing does that, and needs the same saved tensors both times. It is recognised by
        its saved-tensor hooks, or by its autograd.Function, in which tangents are off.
        """
        return (
            saved.foreign_hook() is not self._hook
            or _torch.tangents_enabled() != self._has_tangents
            or must_run_plain()
        )

    @_torch.never_compiled
    def __torch_function__(
        self, func: _Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or func in calls.HARMLESS:
            return func(*args, **kwargs)
        layout = self._layout
        if layout.stale:
            layout.check_fresh((args, kwargs))
        if func in _HANDLERS and args:
            result = _HANDLERS[func](self, func, *args, **kwargs)
        else:
            result = self._call(func, *args, **kwargs)
        if func in calls.PERMUTING:
            layout.note_permutation(args[0] if args else result, result)
        elif (
            layout.has_converted and args and (func in calls.MAY_COPY or "memory_format" in kwargs)
        ):
            layout.note(func, args[0], result, kwargs)
        return result

    def _call(self, func: _Function, /, *args: Any, **kwargs: Any) -> Any:
        is_watching = self._deferred or self._layout.has_converted
        if is_watching and (written := calls.written_in_place(func, args, kwargs)) is not None:
            return self._write(written, func, args, kwargs)
        return func(*args, **kwargs)

    def new_uses(self) -> OutputUses:
        return OutputUses(is_example=self.is_example)

    def _watch(self, deferred: Deferred) -> Deferred:
        self._deferred.add(weakref.ref(deferred.pending, self._deferred.discard))
        return deferred

    def _write(self, written: Any, func: _Function, args: Any, kwargs: Any) -> Any:
        self._read_before_writing(written)
        tensors = [written] if isinstance(written, Tensor) else [*escapes.tensors_in([written])]
        for tensor in tensors:
            # autograd loses track of a subclass's views in both of these cases.
            is_tracked = type(tensor) is Deferred and tensor.requires_grad
            if is_tracked and (tensor is not written or tensor.pending.has_moved):
                self.cannot_change(tensor.pending.uses, func.__name__)  # type: ignore[attr-defined]
        result = func(*args, **kwargs)
        for tensor in tensors if self._layout.has_converted else ():
            self._layout.after_write(tensor)
        return result

    def _read_before_writing(self, written: Any) -> None:
        for pending in self._alive():
            is_tensor = isinstance(written, Tensor)
            if not is_tensor or any(
                _torch.share_memory(written, tensor) for tensor in pending.inputs
            ):
                pending.read("an in-place change to what it is computed from")

    def _source(self, x: Any) -> Source | None:
        return x.look_through() if type(x) is Deferred and not self.is_recomputed() else None

    def _uncopied(self, x: Any) -> Any:
        source = type(x) is Deferred and self._source(x)
        return source.bypass() if source and source.norm is None else x

    def _is_ours(self, x: Any) -> bool:
        is_plain = type(x) is Tensor and x.dtype in DTYPES and x.layout is torch.strided
        return is_plain and not x.is_nested and not self.is_recomputed()

    def admit(self, call: BatchNormCall) -> tuple[Measure, OutputUses] | None:
        """The statistics function and a record of uses, or None to leave the BatchNorm to torch."""
        x, known_by = call.input, call.weight if call.running_mean is None else call.running_mean
        neuron = self._neurons.get(id(known_by))
        if neuron is None or not self._is_ours(x):
            return None
        preference = neuron._preference()
        if layer_unfused_reason(neuron, preference, x.device, x.dtype):
            return None
        measure = call.measurer(preference)
        return (measure, OutputUses(id(known_by))) if measure else None

    def _batch_norm(self, func: _Function, x: Any, *args: Any, **kwargs: Any) -> Any:
        call = BatchNormCall(self._uncopied(x), *args, **kwargs)
        if (admitted := self.admit(call)) is None:
            return func(*call)
        measure, uses = admitted
        output = self._watch(defer_output(call.input, measure(call), uses))
        if self._layout.has_converted or memory_format(call.input) is not None:
            return output
        # torch's BatchNorm makes any other layout contiguous.
        return self._watch(defer_contiguous(output, output.source, uses))

    def _rearrange(self, func: _Function, x: Any, *args: Any, **kwargs: Any) -> Any:
        if type(x) is not Deferred or (source := self._source(x)) is None:
            return self._view(func, x, *args, **kwargs)
        before = source.tensor
        after = self._layout.view(func, before, *args, **kwargs)
        is_view = after.dtype is before.dtype and _torch.share_memory(after, before)
        if is_view and (x.stride() == before.stride() or x.is_contiguous()):  # Never a copy.
            result = x.rearranged(func, *args, **kwargs)
        else:
            result = self._view(func, x, *args, **kwargs)
        if type(result) is Deferred and (is_view or source.norm is None):
            result.source = Source(after, *source[1:])
        return result

    def _view(self, func: _Function, x: Any, *args: Any, **kwargs: Any) -> Any:
        if self._layout.has_converted or func not in calls.STRICT_VIEWS:
            return self._layout.view(func, x, *args, **kwargs)
        return func(x, *args, **kwargs)

    def _contiguous(self, func: _Function, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not args and not kwargs and not x.is_contiguous():
            source = self._source(x)
            if source or (
                self._layout.has_converted and self._is_ours(x) and layouts.is_channels_last(x)
            ):
                return self._watch(defer_contiguous(x, source, self.new_uses()))
        result = func(x, *args, **kwargs)
        return result if result is x else origin.pass_on(x, result)

    def _layout_blind(self, func: _Function, *args: Any, **kwargs: Any) -> Any:
        if not self._deferred and not kwargs:
            return func(*args, **kwargs)
        if "out" in kwargs:
            return self._write(kwargs["out"], func, args, kwargs)
        return func(*map(self._uncopied, args), **kwargs)

    def expose(self, func: _Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._read_before_writing(x)
        self._layout.after_write(x, is_seen=False)
        return super().expose(func, x, *args, **kwargs)

    def _is_converted(self, x: object) -> bool:
        """Whether its layout may differ from the plain model's."""
        layout = self._layout
        is_possible = layout.has_converted and isinstance(x, Tensor) and x.dim() > 1
        return is_possible and (layout.has_permuted or layouts.is_channels_last(x))  # type: ignore[arg-type]

    def _raw_access(self, func: _Function, x: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_converted(x):
            self.relies_on_layout(
                f"it calls {func.__name__}",
                func is not Tensor.data_ptr and not self._layout.has_permuted,
            )
        return self._call(func, x, *args, **kwargs)

    def _watch_gradient(self, func: _Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._layout.has_copy(x):
            self.relies_on_layout(f"it calls {func.__name__} on a tensor that was copied", False)
        return func(x, *args, **kwargs)

    def _draw(self, func: _Function, x: Any, *args: Any, **kwargs: Any) -> Any:
        is_idle = kwargs.get("p") == 0 or kwargs.get("training") is False
        if self._is_converted(x) and not is_idle:
            is_known = not self._layout.has_permuted and layouts.is_dense_channels_last(
                x.shape, x.stride()
            )
            if not is_known or calls.written_in_place(func, (x,), kwargs) is not None:
                self.relies_on_layout("it draws random numbers in the order of memory", False)
            else:
                x = x.contiguous()
        return self._call(func, x, *args, **kwargs)

    def _convolve(self, func: _Function, x: Any, *args: Any, **kwargs: Any) -> Any:
        x, is_flat = self._uncopied(x), func is functional.conv1d
        is_eligible = self._channels_last and self._is_ours(x) and x.dim() == 4 - is_flat
        if not (is_eligible and self.wants_channels_last(x)):
            return func(x, *args, **kwargs)
        return self._layout.convolve(func, x, *args, **kwargs)

    def _max_pool(self, func: _Function, x: Any, *args: Any, **kwargs: Any) -> Any:
        axes, source = calls.POOLED_AXES[func], self._source(x)
        tensor, norm = (source.tensor, source.along_its_axis()) if source else (x, None)
        is_possible = self._is_ours(tensor) and (source is None or source.norm is None or norm)
        is_possible = is_possible and not (axes == 3 and torch.is_autocast_enabled("cpu"))
        window = calls.read_window(axes, *args, **kwargs) if is_possible else None
        if window is None or tensor.dim() != axes + 2 or (norm and norm.axis != 1):
            return func(self._uncopied(x), *args, **kwargs)
        tensor = tensor.unsqueeze(2) if axes == 1 else tensor
        if (pool := pooling.find_pool(tensor, window)) is None:
            return func(self._uncopied(x), *args, **kwargs)
        if source:
            source.bypass()
        if not (source and norm):
            pooled = pooling.max_pool(pool, tensor)
            return pooled.squeeze(2) if axes == 1 else pooled
        pooled, norm = pooling.max_pool_normalized(pool, tensor, norm)
        uses = source.chain[0].uses
        uses.is_pooled = True
        return self._watch(defer_output(pooled.squeeze(2) if axes == 1 else pooled, norm, uses))

    def _run_unwatched(self, layer: SpikingLayer, run: Run[_T], tensors: Sequence[Tensor]) -> _T:
        if self._layout.stale:
            self._layout.check_fresh(tensors)
        source = self._source(tensors[0]) if tensors else None
        if source is None:
            return run(tensors, None)
        x, *others = tensors
        if source.norm is None:
            return run((source.bypass(), *others), None)
        norm = source.along_its_axis()
        if norm is None or norm.axis <= layer.batch_first:
            return run(tensors, None)
        source.chain[0].uses.neurons.append(layer)
        results = run_normalized(run, source.bypass(), others, norm)
        # The model may have called `contiguous()`, and expect that layout in the results.
        if len(source.chain) > 1 and not self._layout.has_converted:
            results = _torch.tree_map_only(
                Tensor, functools.partial(layouts.laid_out_as, x), results
            )
        return results


def norm_keys(norm: nn.Module) -> list[int]:
    """The ids of the tensors that identify a BatchNorm, as `batch_norm` is not given its module."""
    running_mean, weight = (
        _torch.own_buffers(norm).get("running_mean"),
        _torch.own_parameters(norm).get("weight"),
    )
    return [id(tensor) for tensor in (running_mean, weight) if tensor is not None] or [id(None)]


_HANDLERS: dict[_Function, _Function] = {
    **dict.fromkeys((*calls.REARRANGING, *calls.STRICT_VIEWS), FusionMode._rearrange),
    **dict.fromkeys(calls.LAYOUT_BLIND, FusionMode._layout_blind),
    **dict.fromkeys(UNVERSIONED, FusionMode.expose),
    **dict.fromkeys(calls.RAW_ACCESS, FusionMode._raw_access),
    **dict.fromkeys(calls.RANDOM, FusionMode._draw),
    **dict.fromkeys(calls.POOLED_AXES, FusionMode._max_pool),
    **dict.fromkeys((functional.conv1d, functional.conv2d), FusionMode._convolve),
    **dict.fromkeys((Tensor.register_hook, Tensor.retain_grad), FusionMode._watch_gradient),
    functional.batch_norm: FusionMode._batch_norm,
    Tensor.contiguous: FusionMode._contiguous,
}
