"""The layer for each type of NIR node."""

from collections.abc import Callable
from typing import Any, NamedTuple

import nir
import numpy as np
import torch
from torch import Tensor, nn

from snncore.errors import NirError
from snncore.exchange import euler, steps
from snncore.exchange.layers import Delay, Scale, StackedLinear, SumPool2d
from snncore.exchange.network import Shape, apply, without_leading_ones
from snncore.nn.neuron import Neuron
from snncore.surrogate import Sigmoid


class Built(NamedTuple):
    layer: nn.Module
    takes: Shape
    gives: Shape


class Site(NamedTuple):
    """A node in its place in the graph."""

    node: Any
    where: str
    source: str
    shape: Shape  # That of its input.
    dt: float

    def array(self, name: str, value: Any) -> Any:
        """Checks an array, and returns it as float64. Only a threshold may be infinite."""
        array = np.asarray(value.detach().cpu().double() if isinstance(value, Tensor) else value)
        may_be_infinite = name.endswith("threshold")
        if array.dtype.kind not in "biuf" or np.isnan(array).any():
            raise NirError(f"{self.where} has a {name} that is not all numbers.")
        if not may_be_infinite and np.isinf(array).any():
            raise NirError(f"{self.where} has an infinite {name}.")
        return array.astype(np.float64)

    def per_element(self, name: str, value: Any) -> Any:
        """Returns the array in the input's shape, or as one number that stands for all."""
        array = self.array(name, value)
        if array.size == 1:
            return array.reshape(())
        self.expect(array.shape)
        return array.reshape(self.shape)

    def expect(self, shape: Any) -> Shape:
        """Raises unless the input has that shape."""
        sizes = tuple(map(int, shape))
        if without_leading_ones(sizes) != without_leading_ones(self.shape):
            raise self.misfit(str(list(sizes)))
        return sizes

    def with_axes(self, *names: str) -> Shape:
        sizes = without_leading_ones(self.shape)
        if len(sizes) > len(names):
            raise self.misfit(f"[{', '.join(names)}]")
        return (1,) * (len(names) - len(sizes)) + sizes

    def misfit(self, wanted: str) -> NirError:
        return NirError(
            f"the graph's shapes disagree: {self.where} takes {wanted}, but {self.source} gives "
            f"{list(self.shape)}."
        )

    def whole(self, name: str, count: int) -> tuple[int, ...]:
        """Reads a setting that has a whole number for each of `count` axes."""
        array = self.array(name, getattr(self.node, name)).ravel()
        if array.size not in (1, count) or (array % 1).any():
            raise NirError(f"{self.where} has the {name} {array}, and needs {count} whole numbers.")
        return tuple(map(int, np.broadcast_to(array, count)))

    def output_of(self, layer: nn.Module, takes: Shape) -> Shape:
        """The shape that a layer on the meta device gives."""
        try:
            return tuple(apply(layer, torch.empty(1, 1, *takes, device="meta")).shape[2:])
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
            raise NirError(
                f"the graph's shapes disagree: {self.where} cannot take the {list(self.shape)} "
                f"that {self.source} gives. {error}"
            ) from None


def build(site: Site) -> Built:
    for classes, builder in _BUILDERS:
        if isinstance(site.node, classes):
            return builder(site)
    known = sorted(cls.__name__ for classes, _ in _BUILDERS for cls in classes)
    raise NirError(f"{site.where} is of an unknown type. from_nir knows {', '.join(known)}.")


def _tensor(array: Any) -> Tensor:
    return torch.tensor(array, dtype=torch.get_default_dtype())


def _constant(array: Any) -> Any:
    """An array as one number if all its elements agree, which saves the kernel memory traffic."""
    if array is None:
        return None
    return float(array.flat[0]) if (array == array.flat[0]).all() else _tensor(array)


def _neuron(site: Site) -> Built:
    step, constants, firing, initial = euler.discretized(
        site.node, site.per_element, site.dt, site.where
    )
    params = {name: _constant(array) for name, array in (constants | firing).items()}
    params["surrogate"] = Sigmoid(strict=True) if firing else None
    if step is not steps.threshold:
        params = {"v_threshold": None, "v_reset": None, "detach_reset": False} | params
    starts = {name: _constant(array) for name, array in initial.items()}
    return Built(Neuron(step, params, initial=starts), site.shape, site.shape)


def _bias(site: Site, shape: Shape) -> Tensor | None:
    if (given := getattr(site.node, "bias", None)) is None:
        return None
    bias = site.array("bias", given)
    if bias.size != 1 and without_leading_ones(bias.shape) != without_leading_ones(shape):
        raise NirError(
            f"the graph's shapes disagree: {site.where} has a bias of {list(bias.shape)}, and its "
            f"weight needs {list(shape)}."
        )
    return _tensor(np.resize(bias, shape))


def _filled(layer: Any, weight: Any, bias: Tensor | None) -> Any:
    """Gives values to a layer that was made on the meta device, to draw no random number."""
    layer.weight = nn.Parameter(_tensor(weight))
    layer.bias = None if bias is None else nn.Parameter(bias)
    return layer


def _linear(site: Site) -> Built:
    weight = site.array("weight", site.node.weight)
    *rows, outputs, inputs = weight.shape
    takes, gives = site.expect((*rows, inputs)), (*rows, outputs)
    if rows:
        return Built(StackedLinear(_tensor(weight), _bias(site, gives)), takes, gives)
    layer = _filled(nn.Linear(inputs, outputs, device="meta"), weight, _bias(site, gives))
    return Built(layer, takes, gives)


def _convolution(site: Site) -> Built:
    node, weight = site.node, site.array("weight", site.node.weight)
    axes = ["length"] if isinstance(node, nir.Conv1d) else ["H", "W"]
    count, (groups,), takes = len(axes), site.whole("groups", 1), site.with_axes("channels", *axes)
    if weight.ndim != 2 + count or groups < 1 or len(weight) % groups:
        raise NirError(f"{site.where} has a weight of {list(weight.shape)} for {groups} groups.")
    stated = takes[1:] if node.input_shape is None else site.whole("input_shape", count)
    site.expect((weight.shape[1] * groups, *stated))
    stride, dilation = site.whole("stride", count), site.whole("dilation", count)
    padding = node.padding if isinstance(node.padding, str) else site.whole("padding", count)
    if padding == "same" and max(stride) > 1:
        raise NirError(f"{site.where} has a stride and the padding 'same'. Give it in numbers.")
    sizes = (takes[0], len(weight), weight.shape[2:])
    cls: Any = nn.Conv1d if count == 1 else nn.Conv2d
    layer = cls(*sizes, stride, padding, dilation, groups, device="meta")
    gives = site.output_of(layer, takes)
    return Built(_filled(layer, weight, _bias(site, gives[:1])), takes, gives)


def _pool(site: Site) -> Built:
    settings: Any = {name: site.whole(name, 2) for name in ("kernel_size", "stride", "padding")}
    layer = (SumPool2d if isinstance(site.node, nir.SumPool2d) else nn.AvgPool2d)(**settings)
    takes = site.with_axes("channels", "H", "W")
    return Built(layer, takes, site.output_of(layer, takes))


def _flatten(site: Site) -> Built:
    stated = (site.node.input_type or {}).get("input")
    takes = site.shape if stated is None else site.expect(stated)
    first, last = (site.whole(name, 1)[0] for name in ("start_dim", "end_dim"))
    if min(first, last) < -len(takes):
        raise site.misfit(f"at least {-min(first, last)} axes")
    layer = nn.Flatten(*(axis + 2 if axis >= 0 else axis for axis in (first, last)))
    return Built(layer, takes, site.output_of(layer, takes))


def _scale(site: Site) -> Built:
    return Built(Scale(_tensor(site.per_element("scale", site.node.scale))), site.shape, site.shape)


def _delay(site: Site) -> Built:
    count = site.per_element("delay", site.node.delay) / site.dt
    if (count < 0).any():
        raise NirError(f"{site.where} has a negative delay.")
    if not (is_whole := np.isclose(count, count.round(), rtol=1e-6, atol=1e-6)).all():
        raise NirError(
            f"{site.where} has a delay of {np.extract(~is_whole, count)[0]:g} steps at "
            f"dt={site.dt:g}. Choose a dt that divides each delay, or round the delays."
        )
    layer = Delay(torch.tensor(np.minimum(count.round(), 2**62), dtype=torch.int64))
    return Built(layer, site.shape, site.shape)


_BUILDERS: list[tuple[tuple[type, ...], Callable[[Site], Built]]] = [
    (euler.NEURONS, _neuron),
    ((nir.Affine, nir.Linear), _linear),
    ((nir.Conv1d, nir.Conv2d), _convolution),
    ((nir.AvgPool2d, nir.SumPool2d), _pool),
    ((nir.Flatten,), _flatten),
    ((nir.Scale,), _scale),
    ((nir.Delay,), _delay),
]
