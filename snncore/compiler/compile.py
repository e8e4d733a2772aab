"""`compile`: makes each call of a model go through Dynamo and our backend."""

import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from snncore import _torch
from snncore.compiler.backend import backend
from snncore.compiler.stateless import StatelessForward, make_stateless, undo_stateless
from snncore.compiler.synchronized import made_traceable
from snncore.errors import check_flag
from snncore.monitoring.stance import our_compiler_on
from snncore.nn.layer import SpikingLayer
from snncore.nn.recurrent import Recurrent
from snncore.ops.conditions import WRAPPERS, must_run_plain
from snncore.runtime.checks import check_module

_M = TypeVar("_M", bound=nn.Module)
_serial_numbers = itertools.count()


def compile(model: _M, *, stateless: bool = False, cuda_graphs: bool = True) -> _M:
    """Fuse the model's layers and replay them from CUDA graphs, in place, and return it.

    It captures each new kind of call when that first comes, and logs what it fused, and why not the
    rest, to the logger "snncore" at level INFO. A copy or a pickle is not compiled.

    Args:
        stateless: Each call starts from rest, and nothing reads a final state after it. That
            holds for `model.forward`, copies and pickles too.
        cuda_graphs: On a GPU, replay both passes, which takes the host almost no time.
    """
    check_module("model", model)
    check_flag("stateless", stateless)
    check_flag("cuda_graphs", cuda_graphs)
    if isinstance(model, WRAPPERS) or hasattr(model, "get_compiler_config"):
        raise TypeError(
            f"this {type(model).__name__} wraps the model or has compiled it. Call "
            "snncore.compile on the model itself, and wrap it afterwards."
        )
    undo_stateless(model)
    forward = make_stateless(model) if stateless else None
    _set_copying(model, is_on=True)
    _torch.set_compiled_call(model, _CompiledCall(model, forward, cuda_graphs))
    return model


def undo_compile(model: nn.Module) -> None:
    undo_stateless(model)
    if isinstance(_torch.compiled_call(model), _CompiledCall):
        _set_copying(model, is_on=False)
        _torch.set_compiled_call(model, None)


def _set_copying(model: nn.Module, *, is_on: bool) -> None:
    for layer in model.modules():
        if isinstance(layer, SpikingLayer) and not isinstance(layer, Recurrent):
            vars(layer)["_keeps_a_copy"] = is_on


def _call(model: nn.Module, discarding: Sequence[SpikingLayer], args: Any, kwargs: Any) -> Any:
    outputs = _torch.call_uncompiled(model, args, kwargs)
    for layer in discarding:  # Inside the graph, so that their states are not among its outputs.
        layer._drop_state()
    return outputs


class _CompiledCall:
    def __init__(
        self, model: nn.Module, stateless: StatelessForward | None, cuda_graphs: bool
    ) -> None:
        self._model, self._stateless = model, stateless
        # Dynamo keeps its graphs with a function's code, and the sizes that it saw by that name.
        code = _call.__code__.replace(co_name=f"compiled_{next(_serial_numbers)}")
        self._compiled: Callable[..., Any] = torch.compile(
            types.FunctionType(code, globals()),
            backend=backend,
            options={"cuda_graphs": cuda_graphs},
        )

    @_torch.outside_graphs
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = _torch.called_module(_torch.COMPILED_CALL, self) or self._model

        def plain() -> Any:
            return _torch.call_uncompiled(model, args, kwargs)

        def compiled(modules: Sequence[nn.Module], discarding: Sequence[SpikingLayer]) -> Any:
            with made_traceable(modules), _torch.compiler_settings(), our_compiler_on():
                return self._compiled(model, discarding, args, kwargs)

        # A replica of DataParallel's has this call too, and lasts too short a time to compile.
        is_plain = model is not self._model or must_run_plain()
        if self._stateless:
            return self._stateless.from_rest(model, plain, None if is_plain else compiled)
        return plain() if is_plain else compiled([*model.modules()], ())

    def __reduce__(self) -> tuple[Any, ...]:
        """torch leaves it out of most copies, but not that of a parametrized model."""
        return type(None), ()
