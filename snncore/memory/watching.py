"""The torch function mode under which spikes are packed."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from snncore import _torch
from snncore.memory import origin

_T = TypeVar("_T")
# What lets code change a tensor without raising its version counter.
_UNVERSIONED: frozenset[Callable[..., Any]] = frozenset(
    (
        *(Tensor.data.__get__, Tensor.data.__set__),  # type: ignore[attr-defined]
        *(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__),
        vars(Tensor)["__cuda_array_interface__"].__get__,
    )
)


class WatchingMode(TorchFunctionMode):
    """Notices when spikes may change without a new version, and then stops packing them."""

    @_torch.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or func not in _UNVERSIONED:
            return func(*args, **(kwargs or {}))
        origin.disown(args[0])
        result = func(*args, **(kwargs or {}))
        origin.disown(args[0])  # Assigning `.data` has given it other memory.
        return result

    def run_unseen(self, run: Callable[..., _T], *args: Any) -> _T:
        """Calls `run(*args)` with the mode off. snncore's own use of torch needs no watching."""
        _torch.pop_function_mode()
        try:
            return run(*args)
        finally:
            _torch.push_function_mode(self)


def current_mode() -> WatchingMode | None:
    mode = _torch.innermost_function_mode()
    return mode if isinstance(mode, WatchingMode) else None


def is_users_hook(hook: object) -> bool:
    """Whether the hook comes from outside snncore. Our own only watch, so they may be skipped."""
    return not str(getattr(hook, "__module__", "")).startswith("snncore.")
