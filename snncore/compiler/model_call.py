"""One call of an optimized model: how it starts and ends, and what leaves it."""

import abc
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from snncore import _torch
from snncore.compiler import escapes
from snncore.compiler.deferred import (
    Deferred,
    DeferredValues,
    OutputUses,
    reveal,
)
from snncore.compiler.layout_change import LayoutChange, memory_of
from snncore.memory import saved
from snncore.memory.thread_state import ThreadState
from snncore.memory.watching import WatchingMode, current_mode
from snncore.ops import layouts

_T = TypeVar("_T")
_KEPT = "code that keeps or returns it"


class ModelCall(WatchingMode, abc.ABC):
    """A subclass replaces torch's functions, and says what to do where that is not safe."""

    is_example = False

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._layout = LayoutChange(weakref.proxy(self))
        self._deferred: set[weakref.ref[DeferredValues]] = set()

    @abc.abstractmethod
    def relies_on_layout(self, reason: str, is_wrong: bool) -> None:
        """The model does something whose result channels-last may change, or surely does."""

    @abc.abstractmethod
    def lacks_gradient(self, uses: OutputUses) -> None:
        """A deferred tensor outlives the call, and some of its gradient will skip it."""

    @abc.abstractmethod
    def cannot_change(self, uses: OutputUses, operation: str) -> None:
        """The operation is about to change a deferred tensor, and would get a wrong gradient."""

    def run(self, forward: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        before = ThreadState()
        try:
            outer = current_mode() and _torch.pop_function_mode()
            if packs := _torch.saved_tensor_hooks_enabled() and not _torch.PACKING.is_off():
                saved.start_packing("bits")
            self._hook, self._has_tangents = saved.foreign_hook(), _torch.tangents_enabled()
            # `with self` would pop another mode, if an interrupt came while this one was off.
            _torch.push_function_mode(self)
            outputs = forward(*args, **kwargs)
            _torch.pop_function_mode()
            outputs = self._finish(outputs)
            if packs:
                saved.stop_packing()
            if outer:
                _torch.push_function_mode(outer)
            return cast("_T", outputs)
        except BaseException as error:
            before.restore(error)
            raise
        finally:
            self._layout.copied_views.clear()

    def _finish(self, outputs: Any) -> Any:
        """Makes the outputs ordinary tensors, and reports those that cannot act as such."""
        for pending in self._alive():
            is_read = pending.values is not None
            pending.read(_KEPT)  # After the call, nothing watches its inputs.
            # One that was read may only be saved for backward. A layout's copy often is.
            may_be_kept = not is_read or pending.uses.norm_key is not None
            if may_be_kept and pending.misses_gradient() and torch.is_grad_enabled():
                self.lacks_gradient(pending.uses)
        looks_further = self.is_example or self._layout.stale
        if type(outputs) is Tensor and not (looks_further or self._needs_handing_over(outputs)):
            return outputs
        leaves = {id(leaf): leaf for leaf in _torch.tree_leaves(outputs)}.values()
        returned = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        copied = [tensor for tensor in returned if self._needs_handing_over(tensor)]
        kept = [*escapes.tensors_in(leaf for leaf in leaves if not isinstance(leaf, Tensor))]
        kept += escapes.kept_by(self._model) if looks_further or copied else ()
        self._layout.check_fresh((*returned, *kept))
        if self._layout.has_converted and any(map(layouts.is_channels_last, kept)):
            self.relies_on_layout("it keeps a tensor, or returns one inside an object", False)
        escaping = [tensor for tensor in (*returned, *kept) if tensor.grad_fn]
        if len(escaping) > 1 and any(map(self._layout.has_copy, escaping)):
            self.relies_on_layout("it returns a copy beside other tensors", False)
        for tensor in copied:
            self._check_copy(tensor, [*(other for other in returned if other is not tensor), *kept])
        copies = {id(tensor): self._hand_over(tensor) for tensor in copied}
        return (
            _torch.tree_map_only(Tensor, lambda t: copies.get(id(t), t), outputs)
            if copies
            else outputs
        )

    def _check_copy(self, tensor: Tensor, others: Sequence[Tensor]) -> None:
        """The copy that is returned has neither the memory nor the readers of `tensor`."""
        is_shared = memory_of(tensor) in map(memory_of, others)
        if is_shared or escapes.feeds_another(tensor, others):
            if type(tensor) is Deferred:
                self.lacks_gradient(tensor.pending.uses)
            else:
                self.relies_on_layout("it returns a tensor that another one comes from", False)

    def _needs_handing_over(self, output: Tensor) -> bool:
        return type(output) is Deferred or (
            self._layout.has_converted and layouts.is_channels_last(output)
        )

    def _hand_over(self, output: Tensor) -> Tensor:
        output = reveal(output, _KEPT) if type(output) is Deferred else output
        return output.contiguous() if self._needs_handing_over(output) else output

    def _alive(self) -> list[DeferredValues]:
        return [pending for reference in list(self._deferred) if (pending := reference())]
