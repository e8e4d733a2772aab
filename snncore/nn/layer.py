"""What our neurons share with other libraries' neurons."""

import copy
import weakref
from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from snncore import _torch
from snncore.backends.contract import Request
from snncore.backends.discovery import installed
from snncore.backends.selection import Choice, Preference, explain_request
from snncore.errors import SnnError
from snncore.frontend.precision import Precision
from snncore.nn.probe import LayerProbe
from snncore.nn.subclassing import class_of
from snncore.program.program import Program
from snncore.runtime.call import Call
from snncore.runtime.explanation import RecurrentChoice

COMPANION = "_snncore_companion"  # A converted module's attribute. See `compat/companion.py`.


class Resettable(nn.Module):
    """A module that `reset` puts to rest."""

    _snncore_companion: Any
    _snncore_owner: weakref.ref[nn.Module] | None = None

    @property
    def _owner(self) -> Any:
        """The module that the model holds: this one, or the one whose companion it is."""
        return self if self._snncore_owner is None else self._snncore_owner()

    def _forget(self) -> None:
        """Drop the state that it carries."""
        raise NotImplementedError

    def _prepare_masked_reset(self, mask: Tensor) -> Callable[[], None]:
        """Returns a function that resets just those samples, or raises if it cannot."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        state = detached(super().__getstate__())
        return state | {"_buffers": detached(_torch.own_buffers(self))}


class SpikingLayer(Resettable):
    """What `compile` and `explain` need of a `Neuron`, or of another library's."""

    batch_first: bool
    _precision: Precision | None = None
    # Set in a compiled model, which may change the layer's input in place, even outside a graph.
    _keeps_a_copy = False
    _snncore_probe: LayerProbe | None = None  # While a monitor is on.

    def _preference(self) -> Preference:
        """What chooses its backend on this thread."""
        raise NotImplementedError

    def _drop_state(self) -> None:
        """Let go of the final state. Until the next reset, reading it raises `dropped_state`."""

    def _observe(self, call: Call, output: Tensor) -> None:
        """Shows the call's output to the layer's probe."""
        assert self._snncore_probe is not None
        program = None if call.step.loop_reason else call.step.program
        self._snncore_probe.observe(
            "firing",
            output,
            call.operands.lengths,
            form="batch_first" if self.batch_first else "time_first",
            is_binary=program is not None and program.is_binary,
        )

    def _explain(self, x: Tensor) -> Choice | RecurrentChoice:
        raise NotImplementedError

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """torch would give a parametrized layer a copy of all it holds, running state included."""
        if own := getattr(super(), "__deepcopy__", None):
            return cast("Self", own(memo))
        if parametrize.is_parametrized(self):  # Its own class refuses to be pickled.
            reduced: Any = object.__new__, (type(self),), class_of(self).__getstate__(self)
        else:
            reduced = self.__reduce_ex__(4)
        return cast("Self", copy._reconstruct(self, memo, *reduced))  # type: ignore[attr-defined]

    def _explain_program(self, program: Program, x: Tensor) -> Choice:
        return explain_request(self._preference(), Request(x.device, x.dtype, program.operations))


def companion_of(module: nn.Module) -> Any:
    """Returns the object that has snncore's methods for a converted module, or else the module."""
    return module._snncore_companion if COMPANION in module.__dict__ else module


def spiking_layer(module: nn.Module) -> SpikingLayer | None:
    """The layer that runs this module's neurons on snncore, or None if it has none of its own."""
    return layer if isinstance(layer := companion_of(module), SpikingLayer) else None


def explain_loop(reason: str) -> Choice:
    return Choice("reference", {name: [reason] for name in sorted({*installed()} - {"reference"})})


def dropped_state() -> SnnError:
    return SnnError(
        "this neuron's final state was not kept, since its model is compiled with stateless=True. "
        "To read it or go on from it, compile with stateless=False. To start from rest, reset it."
    )


def cannot_mask(layer: nn.Module, reason: str) -> SnnError:
    return SnnError(
        f"snncore cannot reset only some samples of this {type(layer).__name__}, since "
        f"{reason}. Reset it with no mask, or assign its states yourself."
    )


def takes_one_step(layer: Any) -> bool:
    """Whether the input of a layer with a state has no time axis."""
    if hasattr(layer, "step_mode"):
        return bool(layer.step_mode != "m")
    return _class_takes_one_step(type(layer))


@_torch.constant_under_compile
def _class_takes_one_step(cls: type) -> bool:
    if hasattr(cls, "forward_step"):  # Our own layers have that for one step.
        return False
    return not any(base.__name__.startswith("MultiStep") for base in cls.__mro__)


def detached(values: dict[str, Any]) -> dict[str, Any]:
    """Cuts each computed tensor from its history, as a copy or a pickle needs."""
    return {
        name: value.detach() if isinstance(value, Tensor) and not value.is_leaf else value
        for name, value in values.items()
    }


def check_mask(mask: object, state: Tensor | None = None) -> None:
    """Raises unless `mask` has one flag for each sample of `state`, which a layer carries."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        found = mask.dtype if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise TypeError(
            f"mask must be a bool tensor, true for each sample to reset, but got {found}. Convert "
            "flags with torch.as_tensor(mask).bool()."
        )
    if mask.dim() != 1 or (state is not None and mask.shape != state.shape[:1]):
        carried = "" if state is None else f", and the carried state has {list(state.shape)}"
        raise ValueError(
            f"mask must have the shape [batch], but has {list(mask.shape)}{carried}. Give one "
            "flag for each sample of the last call, or no mask to reset them all."
        )


def reset_samples(state: Tensor, mask: Tensor, rest: Tensor | float) -> Tensor:
    """A new state that is `rest` where `mask` is true. Those samples lose their history."""
    flags = mask.to(state.device).view(-1, *[1] * (state.dim() - 1))
    return torch.where(flags, rest.to(state) if isinstance(rest, Tensor) else rest, state)
