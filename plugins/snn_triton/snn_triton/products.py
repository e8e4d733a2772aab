"""Shares a product with spikes out among GPU threads."""

from collections.abc import Callable
from typing import Any

from snncore.plugin import SpikeProduct


def build(task: SpikeProduct, prepare: Callable[[Any], Any]) -> Callable[..., object] | None:
    return None
