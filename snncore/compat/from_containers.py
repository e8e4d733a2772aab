"""Converts SpikingJelly's `LinearRecurrentContainer`."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from snncore.compat.companion import Companion
from snncore.compat.converter import Converter
from snncore.compat.libraries import is_spikingjelly
from snncore.compat.methods.validation import shallow_copy
from snncore.compat.spikingjelly._feedback import FusedFeedback
from snncore.nn.layer import SpikingLayer

_NAME = "LinearRecurrentContainer"


class _Container(Companion, FusedFeedback, SpikingLayer):
    """The companion of a container."""

    _calls: ClassVar = {"forward": "_fused_forward", "multi_step_forward": "_fused_sequence"}
    _has_products = True

    def _fused_forward(self, *args: Any, **kwargs: Any) -> None:
        """Leaves the call to the library, which hands a sequence on to `multi_step_forward`."""


class FromContainers(Converter):
    _ours: ClassVar[Mapping[str, type]] = {_NAME: _Container}

    @staticmethod
    def _defines(cls: type) -> bool:
        """Leaves out that of `clock_driven`, which takes one step a call."""
        takes_sequences = hasattr(cls, "multi_step_forward")
        return cls.__name__ == _NAME and takes_sequences and is_spikingjelly(cls, "layer")

    def _validate(self, candidate: Any, module: Any) -> str | None:
        """Checks the wiring of a version that may be unknown, by running it with no layers."""
        probe, size = shallow_copy(module), module.sub_module_out_features
        vars(probe).update(rc=lambda joined: 2 * joined, sub_module=lambda x: x[:, 1:] - x[:, :1])
        probe.y, x = None, torch.ones(3, 1, 1, device="cpu")
        expected = torch.tensor([-2.0, -6.0, -14.0], device="cpu").view_as(x).expand(3, 1, size)
        is_same = torch.equal(probe.multi_step_forward(x), expected)
        return None if is_same else "it does not compute sub_module(rc(cat([x, y])))."
