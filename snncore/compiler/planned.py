"""The mode for a call after the example run. It follows the plan, and narrows it if need be."""

import warnings
from typing import Any

from torch import nn

from snncore import _torch
from snncore.compiler.deferred import OutputUses
from snncore.compiler.mode import FusionMode, norm_keys
from snncore.errors import SnnError, check_format
from snncore.nn.layer import SpikingLayer

PLAN_VERSION = 1
_CURE = "To avoid this, call optimize with example inputs that take this branch"


class PlannedMode(FusionMode):
    """It is built anew for each call, since hooks come and go and layers may be replaced."""

    def __init__(self, model: nn.Module, plan: dict[str, Any]) -> None:
        cure = ", or call optimize on it again"
        check_format("this model was optimized", plan["version"], PLAN_VERSION, cure)
        neurons: dict[int, SpikingLayer] = {}
        self._plan, self._submodules = plan, _Submodules({"": model})
        for name, chain in plan["norms"].items():
            norm, neuron, *passed = map(self._submodules.__getitem__, (name, *chain))
            is_pair = isinstance(neuron, SpikingLayer) and isinstance(norm, nn.Module)
            if (
                is_pair
                and not isinstance(norm, nn.SyncBatchNorm)
                and None not in passed
                and not _torch.is_hooked(neuron, *passed)
            ):
                neurons |= dict.fromkeys(norm_keys(norm), neuron)
        super().__init__(model, neurons, channels_last=plan["channels_last"])

    def relies_on_layout(self, reason: str, is_wrong: bool) -> None:
        outcome = "Call optimize without channels_last=True."
        if not self._plan.get("insists_on_layout"):
            self._plan["channels_last"] = False
            outcome = f"Later calls keep the model's own layout. {_CURE}, or channels_last=False."
        verb = "would" if is_wrong else "may"
        message = f"channels-last {verb} change this call's result, since {reason}. {outcome}"
        if is_wrong:
            raise SnnError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=1)

    def lacks_gradient(self, uses: OutputUses) -> None:
        if uses.norm_key is None:
            self.relies_on_layout("it needs the gradient of a copy that layers skip", False)
        elif (name := self._stop_fusing(uses)) is not None:
            warnings.warn(
                f"the model keeps or returns the output of the fused BatchNorm {name!r}, or gives "
                "it a second reader. In this call its own gradient is incomplete, though those of "
                f"the parameters and inputs are right. Later calls do not fuse it. {_CURE}.",
                RuntimeWarning,
                stacklevel=1,
            )

    def cannot_change(self, uses: OutputUses, operation: str) -> None:
        if uses.norm_key is None:
            self.relies_on_layout(f"it calls {operation} on a copy", True)
        raise SnnError(
            f"{operation} would get a wrong gradient on the output of the fused BatchNorm "
            f"{self._stop_fusing(uses)!r}. Later calls do not fuse it. {_CURE}."
        )

    def _stop_fusing(self, uses: OutputUses) -> str | None:
        """Takes that BatchNorm out of the plan, and returns its name if it was still there."""
        norms = self._plan["norms"]
        for name in norms:
            norm = self._submodules[name]
            if norm is not None and uses.norm_key in norm_keys(norm):
                self._plan["norms"] = {other: norms[other] for other in norms if other != name}
                return str(name)
        return None


class _Submodules(dict[str, Any]):
    """A model's submodules by dotted path, each found through its parent. A missing one is None."""

    def __missing__(self, path: str) -> Any:
        above, _, name = path.rpartition(".")
        parent = self[above]
        found = self[path] = None if parent is None else _torch.own_children(parent).get(name)
        return found
