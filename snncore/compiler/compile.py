"""`compile`: makes each call of a model go through Dynamo and our backend."""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import nn

from snncore import _torch
from snncore.compiler.backend import Backend
from snncore.compiler.capture import Capture, check_unwrapped, is_capture_off, set_copying
from snncore.compiler.optimize import allows_channels_last
from snncore.compiler.stateless import StatelessForward, make_stateless, undo_stateless
from snncore.errors import check_flag
from snncore.nn.layer import SpikingLayer
from snncore.runtime.checks import check_module

_M = TypeVar("_M", bound=nn.Module)


def compile(
    model: _M, *, stateless: bool = False, cuda_graphs: bool = True, recompute: bool = False
) -> _M:
    """Fuse the model's layers around its neurons, and replay them from CUDA graphs.

    The first call captures the model, and takes seconds. `explain` shows what is fused, and why
    not the rest. A copy or a pickle is not compiled: `optimize` does that.

    Args:
        model: Any module. It changes in place, and keeps its class and its `state_dict`.
        stateless: Each call starts from rest, and nothing reads a final state after it. That
            holds for `model.forward`, copies and pickles too.
        cuda_graphs: On a GPU, replay both passes, so that the host launches few kernels.
        recompute: Train in less memory and more time. Backward runs each product again from its
            input spikes, and a long sequence again from states that were kept along the way.

    Returns:
        The same model.

    Example:
        >>> model = snncore.compile(nn.Sequential(nn.Linear(8, 3), snncore.LIF()))
        >>> model(torch.randn(4, 2, 8)).shape  # [T, batch, features]
        torch.Size([4, 2, 3])
    """
    check_module("model", model)
    check_flag("stateless", stateless)
    check_flag("cuda_graphs", cuda_graphs)
    check_flag("recompute", recompute)
    check_unwrapped(model, "compile")
    undo_stateless(model)
    forward = make_stateless(model) if stateless else None
    set_copying(model, is_on=True)
    backend = Backend(cuda_graphs, allows_channels_last(model), recompute)
    _torch.set_compiled_call(model, _CompiledCall(model, forward, backend))
    return model


def undo_compile(model: nn.Module) -> None:
    undo_stateless(model)
    if isinstance(_torch.compiled_call(model), _CompiledCall):
        set_copying(model, is_on=False)
        _torch.set_compiled_call(model, None)


def backend_of(model: nn.Module) -> Backend:
    """The settings that the model is compiled with, or would be."""
    if isinstance(call := _torch.compiled_call(model), _CompiledCall):
        return call.capture.backend
    return Backend(channels_last=allows_channels_last(model))


class _CompiledCall:
    def __init__(
        self, model: nn.Module, stateless: StatelessForward | None, backend: Backend
    ) -> None:
        self._model, self._stateless = model, stateless
        self.capture = Capture(backend)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = _torch.called_module(_torch.COMPILED_CALL, self) or self._model

        def plain() -> Any:
            return _torch.call_uncompiled(model, *args, **kwargs)

        def compiled(discarding: Sequence[SpikingLayer]) -> Any:
            return self.capture.run(_torch.call_uncompiled, model, args, kwargs, discarding)

        # A replica of DataParallel's has this call too, and lasts too short a time to compile.
        is_plain = model is not self._model or is_capture_off()
        if self._stateless:
            return self._stateless.from_rest(model, plain, None if is_plain else compiled)
        return plain() if is_plain else compiled(())

    def __reduce__(self) -> tuple[Any, ...]:
        """torch leaves it out of most copies, but not that of a parametrized model."""
        return type(None), ()


_torch.never_traced(_CompiledCall.__call__)
