"""`to_nir` and `from_nir`. They load the `nir` package when they are first called."""

import math
import numbers
from typing import Any

from torch import Tensor, nn

from snncore.errors import optional
from snncore.runtime.checks import check_module


def to_nir(model: nn.Module, example: Tensor | tuple[Tensor, ...], *, dt: float) -> Any:
    """Return a `nir.NIRGraph` of the model in eval mode. `nir.write(path, graph)` saves it.

    Args:
        model: It stays as it is. What NIR cannot express raises an error that names the layer.
        example: An input, or a tuple of several. Only the shapes and dtypes count.
        dt: The seconds that one time step stands for.
    """
    check_module("model", model)
    examples = example if isinstance(example, tuple) else (example,)
    if not examples or not all(isinstance(each, Tensor) for each in examples):
        raise TypeError(
            f"example must be an input of the model, or a tuple of them, but got {example!r:.80}"
        )
    return optional("snncore.exchange.exporting.tracing", "nir").export(model, examples, _step(dt))


def from_nir(graph_or_path: Any, *, dt: float) -> nn.Module:
    """Return a trainable module that runs the graph on `[T, batch, ...]`, by forward Euler.

    Args:
        graph_or_path: A `nir.NIRGraph`, or a file that `nir.write` saved.
        dt: The seconds that one time step stands for.
    """
    building = optional("snncore.exchange.importing.building", "nir")
    network: nn.Module = building.network_of(graph_or_path, _step(dt))
    return network


def _step(dt: object) -> float:
    wanted = f"dt must be the seconds of one time step, such as 1e-4, but got {dt!r:.80}"
    if isinstance(dt, bool) or not isinstance(dt, numbers.Real):
        raise TypeError(wanted)
    if not 0 < float(dt) < math.inf:
        raise ValueError(wanted)
    return float(dt)
