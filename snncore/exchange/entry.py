"""`to_nir` and `from_nir`. They load the `nir` package when they are first called."""

import math
import numbers
from typing import Any

from torch import Tensor, nn

from snncore.errors import optional
from snncore.exchange.step_loop import StepLoop, is_over_time
from snncore.runtime.checks import check_module


def to_nir(model: Any, example: Tensor | tuple[Tensor | None, ...], *, dt: float) -> Any:
    """Describe a model, in eval mode, as a graph of NIR. It needs the extra `nir`.

    Args:
        model: A module, which may loop over time, or what `over_time` returns. It stays as it is.
            What NIR cannot express raises an error that names the layer.
        example: An input `[T, batch, ...]`, or a tuple of several. Only shapes and dtypes count.
            For `over_time` on a step that passes its state, end the tuple with None.
        dt: The seconds that one time step stands for.

    Returns:
        A `nir.NIRGraph`, which `nir.write(path, graph)` saves.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 3), snncore.LeakyIntegrator())
        >>> graph = snncore.to_nir(model, torch.rand(4, 2, 8), dt=1e-4)
        >>> sorted(type(node).__name__ for node in graph.nodes.values())
        ['Affine', 'Input', 'LI', 'Output']
    """
    examples: tuple[Any, ...] = example if isinstance(example, tuple) else (example,)
    if is_over_time(model):
        model = StepLoop(model, passes_state := bool(examples) and examples[-1] is None)
        examples = examples[: len(examples) - passes_state]
    check_module("model", model)
    if not examples or not all(isinstance(each, Tensor) for each in examples):
        raise TypeError(
            f"example must be an input of the model, or a tuple of them, but got {example!r:.80}"
        )
    return optional("snncore.exchange.exporting.attempts", "nir").export(model, examples, _step(dt))


def from_nir(graph_or_path: Any, *, dt: float) -> nn.Module:
    """Build a trainable module that runs a NIR graph by forward Euler. It needs the extra `nir`.

    Args:
        graph_or_path: A `nir.NIRGraph`, or a file that `nir.write` saved.
        dt: The seconds that one time step stands for. A file does not hold it.

    Returns:
        A module that takes a `[T, batch, ...]` for each Input node, and returns one for each Output
        node, in the order of their names.

    Example:
        >>> x = torch.rand(4, 2, 8)
        >>> model = nn.Sequential(nn.Linear(8, 3), snncore.LeakyIntegrator())
        >>> snncore.from_nir(snncore.to_nir(model, x, dt=1e-4), dt=1e-4)(x).shape
        torch.Size([4, 2, 3])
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
