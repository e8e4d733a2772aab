"""The torch function mode under which spikes are packed."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from snncore import _torch
from snncore.memory import origin

_T = TypeVar("_T")
# What lets code change a tensor without raising its version counter.
UNVERSIONED: frozenset[Callable[..., Any]] = frozenset(
    (
        *(Tensor.data.__get__, Tensor.data.__set__),  # type: ignore[attr-defined]
        *(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__),
        vars(Tensor)["__cuda_array_interface__"].__get__,
    )
)


class WatchingMode(TorchFunctionMode):
    """It notices when spikes may change unseen. A subclass may also rewrite a layer's call."""

    @_torch.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_dynamo_compiling() and func in UNVERSIONED:
            return self.expose(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def expose(self, func: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        origin.disown(x)
        result = func(x, *args, **kwargs)
        origin.disown(x)  # Assigning `.data` has given it other memory.
        return result

    def run_layer(self, layer: Any, run: Callable[..., _T], tensors: Sequence[Tensor]) -> _T:
        """Calls `run(tensors, norm)`. snncore's own use of torch needs no watching."""
        _torch.pop_function_mode()
        try:
            return self._run_unwatched(layer, run, tensors)
        finally:
            _torch.push_function_mode(self)

    def run_unseen(self, run: Callable[..., _T], tensors: Sequence[Any]) -> _T:
        """Calls `run(*tensors)`, which only reads them, in any layout."""
        _torch.pop_function_mode()
        try:
            return run(*map(self._uncopied, tensors))
        finally:
            _torch.push_function_mode(self)

    def _uncopied(self, x: Any) -> Any:
        return x

    def _run_unwatched(self, layer: Any, run: Callable[..., _T], tensors: Sequence[Tensor]) -> _T:
        return run(tensors, None)


def current_mode() -> WatchingMode | None:
    mode = _torch.innermost_function_mode()
    return mode if isinstance(mode, WatchingMode) else None


def is_users_hook(hook: object) -> bool:
    """Ours only watch a model's run, and may be skipped."""
    return not str(getattr(hook, "__module__", "")).startswith("snncore.")
