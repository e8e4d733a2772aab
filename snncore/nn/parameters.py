"""Keeps a step's parameters on a module: as nn.Parameters, as buffers, or as plain values."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from snncore import _torch
from snncore.frontend.signature import check_names
from snncore.frontend.structure import split
from snncore.nn.layer import SpikingLayer
from snncore.runtime.call_cache import PLAIN_TYPES
from snncore.runtime.spike import Surrogate
from snncore.runtime.values import check_value, is_number, without_numpy
from snncore.surrogate import _as_surrogate

_STORES = (*_torch.MODULE_STORES[:2], "_constants")


class Parameters(Mapping[str, Any]):
    """Reads and assigns by name. It holds nothing itself, so copies of a module stay apart."""

    def __init__(self, owner: "ParameterOwner") -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        if name not in self._owner._param_names:
            raise KeyError(f"{name!r}: the parameters are {list(self)}")
        return self._owner._read_value(name)

    def __setitem__(self, name: str, value: Any) -> None:
        check_names("params", [name], "parameters", self._owner._param_names)
        self._owner._assign_param(name, value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._owner._param_names)

    def __len__(self) -> int:
        return len(self._owner._param_names)

    def __repr__(self) -> str:
        return repr(dict(self))


class ParameterOwner(SpikingLayer):
    """Each name in `_param_names` can be read and assigned as an attribute."""

    _param_names: tuple[str, ...] = ()
    _constants: dict[str, Any]  # The parameters that are not tensors.
    # Those that `del` removed, until they are assigned. torch 2.11 cannot trace `|=` or `-=` on it.
    _deleted: frozenset[str] = frozenset()
    _is_loading = False
    _moved_to: torch.device | None = None  # Where `.to` put it, which shows on no number.

    @property
    def params(self) -> Parameters:
        """The step's parameters, to read and assign by name."""
        return Parameters(self)

    def _check_param(self, name: str, value: Any) -> None:
        """A subclass's own limits on a value that is being assigned."""

    def _drop_templates(self) -> None:
        """Called after any assignment that may change a call."""

    def _read_value(self, name: str) -> Any:
        for store in _STORES:
            if name in (values := getattr(self, store)):
                return values[name]
        return getattr(self, name)  # A tool of torch's has made it a property or an attribute.

    def _assign_param(self, name: str, value: Any) -> None:
        value = _as_surrogate(value)
        self._check_param(name, value)  # First, so that a refused value changes nothing.
        split({name: value}, [])
        if isinstance(value, Tensor) or is_number(value):
            check_value(name, value)
        current = _torch.own_parameters(self).get(name)
        if getattr(current, "requires_grad", False) and not isinstance(value, nn.Parameter):
            raise TypeError(
                f"{name} is learned, and this assignment would make it a constant. To limit it, "
                f"write `with torch.no_grad(): layer.{name}.clamp_(...)`, or `copy_` for a new "
                f"value. To stop it on purpose, first call layer.{name}.requires_grad_(False)."
            )
        self._store_param(name, without_numpy(value))
        self._drop_templates()

    def _store_param(self, name: str, value: Any, *, as_attribute: bool = False) -> None:
        if parametrize.is_parametrized(self, name):
            object.__setattr__(self, name, value)
            return
        learned, buffers = _torch.own_parameters(self), _torch.own_buffers(self)
        if name in self._constants or not isinstance(value, Tensor):
            self._constants = dict(self._constants)  # A replica shares them with its original.
        home = vars(self) if as_attribute else self._constants
        if isinstance(value, Tensor) and not as_attribute:
            home = learned if isinstance(value, nn.Parameter) else buffers
        # Written directly, as register_parameter refuses a name like "training" or "type".
        for other in (self._constants, learned, buffers):
            if other is not home:
                other.pop(name, None)
        if isinstance(vars(self).get(name), Tensor):
            del vars(self)[name]
        home[name] = value
        if name in self._deleted:
            self._deleted = self._deleted - {name}

    def _is_swap(self, name: str, tensor: Tensor) -> bool:
        """Whether the tensor is another form of the current value, put there by a tool of torch's.

        Some do that on every call. A check of its values would wait for the GPU, or see only a
        shard, or refuse a value that training has moved past its limit.
        """
        if name in self._constants or parametrize.is_parametrized(self, name):
            return False
        if self._is_loading or _torch.is_replica(self):
            return True
        current = _torch.own_parameters(self).get(name, _torch.own_buffers(self).get(name))
        if current is not None and not isinstance(vars(self).get(name), Tensor):
            return not PLAIN_TYPES.issuperset((type(current), type(tensor)))  # As in fully_shard.
        # Pruning and FSDP take the parameter out first. FSDP does that with `del`, as a user may,
        # and then assigns a parameter or a view of one.
        return name not in self._deleted or any(
            isinstance(candidate, nn.Parameter) for candidate in (tensor, _torch.view_base(tensor))
        )

    def _swap_param(self, name: str, tensor: Tensor) -> None:
        """As on any module, a tensor that stands in for a parameter is no buffer."""
        is_free = not hasattr(type(self), name) and isinstance(vars(self).get(name, tensor), Tensor)
        is_registered = isinstance(tensor, nn.Parameter) or name in _torch.own_buffers(self)
        self._store_param(name, tensor, as_attribute=is_free and not is_registered)

    def __getattr__(self, name: str) -> Any:
        constants = vars(self).get("_constants", ())
        return constants[name] if name in constants else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._param_names:
            super().__setattr__(name, value)
        elif isinstance(value, Tensor) and self._is_swap(name, value):
            self._swap_param(name, value)
        elif (name in vars(self) or hasattr(type(self), name)) and not isinstance(value, Tensor):
            object.__setattr__(self, name, value)  # Such as `training`, beside a namesake.
        else:
            self._assign_param(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name in self._param_names:
            self._deleted = self._deleted | {name}

    def __getstate__(self) -> dict[str, Any]:
        """A shallow copy gets its own tables, since an assignment moves a name between them."""
        state: dict[str, Any] = super().__getstate__()
        return state | {store: state[store].copy() for store in _STORES}

    def _load_from_state_dict(self, saved: Mapping[str, Any], prefix: str, *others: Any) -> None:
        for name, constant in self._constants.items():
            if is_number(constant) and isinstance(found := saved.get(prefix + name), Tensor):
                self._store_param(name, self._own_copy(found))
                self._drop_templates()
        self._is_loading = True
        try:
            super()._load_from_state_dict(saved, prefix, *others)
        finally:
            del self._is_loading

    def _own_copy(self, saved: Tensor) -> Tensor:
        """A checkpoint's tensor, as a buffer in the place of a number."""
        devices = (each.device for each in (*self.parameters(), *self.buffers()))
        return saved.detach().to(next(devices, self._moved_to) or saved.device, copy=True)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def follow(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            moved = fn(value)
            return moved if moved.dtype == value.dtype else value.to(moved.device)

        # A surrogate is no module, so its tensors would stay behind on the old device.
        for value in self._constants.values():
            if isinstance(value, Surrogate):
                Surrogate.__setstate__(value, value._map_values(follow)._attributes())
        vars(self)["_moved_to"] = fn(torch.empty(0, device=self._moved_to)).device
        super()._apply(fn, recurse)
        return self
