"""Layers so small that the host's time for a call is all that they cost."""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from part import OURS, RELU, Figures, Job, Part, Ratio, Setting, Subject

from snncore.tools import measuring

SHAPES = [(4, 4, 1024), (16, 8, 96)]


def _lif(library: Any) -> Any:
    return library.LIF(surrogate=library.surrogate.ATan())


def _scan(library: Any) -> measuring.Layer:
    params = dict(_lif(library).params)
    return lambda x: library.scan(library.steps.leaky, x, params)[0]


def _from_rest(layer: Any) -> measuring.Layer:
    return lambda x: layer.reset() or layer(x)


def _node(library: Any) -> measuring.Layer:
    nodes = importlib.import_module(f"{library.__name__}.compat.spikingjelly.neuron")
    return _from_rest(nodes.MultiStepLIFNode())


LAYERS: dict[str, Callable[[Any], Any]] = {
    "LIF": _lif,
    "LIF, inference": _lif,
    "PLIF": lambda library: library.PLIF(),
    "batch_first LIF": lambda library: library.LIF(batch_first=True),
    "stateful LIF": lambda library: _from_rest(library.LIF(stateful=True)),
    "stateful LIF, streaming": lambda library: library.LIF(stateful=True),
    "MultiStepLIFNode": _node,
    "scan": _scan,
}


def _build(name: str, shape: tuple[int, ...], setting: Setting) -> Subject:
    layer: Any = torch.relu if name == RELU else LAYERS[name](setting.library)
    if isinstance(layer, torch.nn.Module):
        layer.to(setting.device)

    def step_on(shape: tuple[int, ...]) -> Callable[[], Any]:
        x, gradient = measuring.draw(shape, torch.float32, setting.device)
        if name.endswith("streaming"):
            layer.reset()
            return functools.partial(layer, x.detach())
        return measuring.work(layer, x, None if name.endswith("inference") else gradient)

    step_on(SHAPES[0])()  # So the other shape is the layer's second, as a last batch would be.
    step = step_on(shape)
    return Subject(lambda: step)


def case_name(name: str, shape: tuple[int, ...]) -> str:
    return f"{name}, {list(shape)}"


def _jobs() -> Iterator[Job]:
    for shape in SHAPES:
        yield Job(case_name("LIF", shape), RELU, functools.partial(_build, RELU, shape))
        for name in LAYERS:
            build = functools.partial(_build, name, shape)
            yield Job(case_name(name, shape), OURS, build, has_baseline=True)


def _ratios(figures: Figures) -> Iterator[Ratio]:
    for case in (case_name("LIF", shape) for shape in SHAPES):
        yield Ratio(case, "over a ReLU", figures.get(case) / figures.get(case, RELU), at_most=2)


HOST = Part(
    [*_jobs()],
    _ratios,
    smoke_cases=[*itertools.starmap(case_name, itertools.product(LAYERS, SHAPES[1:]))],
    packages=["triton"],
    rounds=101,
    batch_seconds=0.004,
)
