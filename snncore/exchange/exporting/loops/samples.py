"""What stands for one time step's tensor, and the elementwise operations on it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.exchange.exporting import operations, shapes
from snncore.exchange.exporting.values import Place, Value

_COUNT = 32
# Each is smooth, so two formulas of them that agree on random numbers agree everywhere.
SMOOTH = {
    *("add", "sub", "rsub", "mul", "div", "truediv", "neg", "pow", "addcmul", "lerp"),
    *("sigmoid", "tanh", "atan", "where", "masked_fill", "invert", "logical_not"),
}


@dataclasses.dataclass(eq=False)
class Site:
    """A source of random numbers, which stand for its result at each step."""

    place: Place
    number: int  # Sites are numbered as the trace meets them.
    taken: list["Step"] = dataclasses.field(default_factory=list, kw_only=True)

    def samples(self, t: int, like: Tensor) -> Tensor:
        """All elements of a sample have one number, since elementwise code cannot mix them."""
        generator = torch.Generator().manual_seed(self.number * 1_000_003 + t)
        drawn = torch.randn(_COUNT, dtype=torch.float64, generator=generator, device="cpu")
        return self._shaped(drawn).view(-1, *[1] * (like.dim() - 1))

    def _shaped(self, normal: Tensor) -> Tensor:
        return normal * torch.logspace(-1, 2, _COUNT, dtype=normal.dtype, device="cpu")

    def is_static(self) -> bool:
        """Whether its result is the same at each step."""
        return len(self.taken) == 1 and all(site.is_static() for site in self.taken[0].reads)


@dataclasses.dataclass(eq=False)
class Source(Site):
    """A sequence that the loop takes its steps from, or an input that it takes at each step."""

    value: Value  # Without time.
    is_sequence: bool

    def is_static(self) -> bool:
        return not self.is_sequence


@dataclasses.dataclass(eq=False)
class Layer(Site):
    """A call that mixes elements, such as a product with weights."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]  # Those after the input.
    kwargs: dict[str, Any]


@dataclasses.dataclass(eq=False)
class Threshold(Site):
    """A comparison of what it takes with 0."""

    is_strict: bool

    def _shaped(self, normal: Tensor) -> Tensor:
        return (normal > 0).double()


@dataclasses.dataclass(frozen=True, eq=False)
class Step(Value):
    """A tensor `[batch, ...]` of one step."""

    samples: Tensor  # In float64, with the samples for the batch. It broadcasts to the rest.
    reads: dict[Site, int]  # The sites that it is computed from, each with the latest such step.
    place: Place


def result_of(site: Site, t: int, like: Value, place: Place) -> Step:
    return Step(like.sources, like.meta, like.axes, site.samples(t, like.meta), {site: t}, place)


def are_same(a: Tensor, b: Tensor) -> bool:
    return bool((a == b).all())


def are_spikes(samples: Tensor) -> bool:
    """A straight-through estimator's 1 may be rounded."""
    return bool(((samples - (samples > 0.5).double()).abs() < 1e-12).all())


def copied(place: Place, output: Tensor, x: Step) -> Step:
    """Translates a copy or a cast. Spikes fit any dtype."""
    if not are_spikes(x.samples):
        shapes.unchanged(place, output, x)
        return dataclasses.replace(x, meta=output)
    return dataclasses.replace(x, meta=output, samples=x.samples.round())


def computed(place: Place, output: Tensor, function: Callable[..., Any], *given: Any) -> Step:
    """Calls an elementwise function on the samples. `given` are its args and kwargs."""
    steps = [each for each in _torch.tree_leaves(given) if isinstance(each, Step)]
    if any(step.meta.shape != output.shape for step in steps):
        raise place.refusal(
            f"broadcasts a signal to {list(output.shape)}", "NIR's branches add only in one shape."
        )

    def samples_of(x: Step | Tensor) -> Tensor:
        samples = x.samples if isinstance(x, Step) else _constant(place, x, output.dim())
        return samples.bool() if operations.on_meta(x).dtype == torch.bool else samples

    args, kwargs = _torch.tree_map_only((Step, Tensor), samples_of, given)
    reads: dict[Site, int] = {}
    for step in steps:
        reads |= {site: max(t, reads.get(site, t)) for site, t in step.reads.items()}
    samples = function(*args, **kwargs).double()
    return Step(steps[0].sources, output, steps[0].axes, samples, reads, place)


def _constant(place: Place, tensor: Tensor, axes: int) -> Tensor:
    """Returns it in float64, with the size 1 for each axis along which it does not vary."""
    tensor = tensor.detach().cpu().double()[(None,) * (axes - tensor.dim())]
    for axis in range(axes):
        if are_same(tensor, first := tensor.narrow(axis, 0, 1)):
            tensor = first
    if len(tensor) > 1:
        raise place.refusal(
            "has a constant, a state or noise that differs between samples",
            "Reset its states before the export, and draw no random numbers in eval mode.",
        )
    return tensor
