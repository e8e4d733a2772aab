"""What stands for a tensor while a model is traced, and where in the model the trace is."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from snncore.errors import NirError
from snncore.exchange.exporting.builder import Node
from snncore.exchange.network import Shape
from snncore.nn.recurrent import Recurrent


@dataclasses.dataclass(frozen=True)
class Value:
    """The sum of some nodes' outputs, for every time step and sample."""

    sources: tuple[Node, ...]
    meta: Tensor  # It has the shape and dtype.
    # For each axis, its position in NIR's shape. Or "a" or "b" for the example's first two axes,
    # which NIR leaves out, or both letters for those two merged in that order.
    axes: tuple[int | str, ...]

    @property
    def lead(self) -> tuple[str, ...]:
        return tuple(axis for axis in self.axes if isinstance(axis, str))

    @property
    def shape(self) -> Shape:
        positions = range(len(self.axes) - len(self.lead))
        return tuple(self.meta.shape[self.axes.index(position)] for position in positions)

    @property
    def is_in_order(self) -> bool:
        return self.axes == in_order(self.lead, len(self.shape))


def in_order(lead: Sequence[str], count: int) -> tuple[int | str, ...]:
    return (*lead, *range(count))


@dataclasses.dataclass
class Place:
    """The innermost module that is running, and what the trace has learned so far."""

    name: str
    module: nn.Module
    example: Tensor
    dt: float
    sizes: dict[str, int]
    time: str | None = None  # The letter of that axis, once a neuron has shown which it is.
    carriers: set[nn.Module] = dataclasses.field(default_factory=set)  # Of a state.
    stale: Any = None  # A signal that raises when it is read.
    # The layers whose states hold it, with each such state's name and resting value.
    hidden: dict[nn.Module, dict[str, Any]] = dataclasses.field(default_factory=dict)

    @property
    def where(self) -> str:
        return f"{repr(self.name) if self.name else 'the model'} ({type(self.module).__name__})"

    def refusal(self, fault: str, cure: str) -> NirError:
        return refusal(self.where, fault, cure)

    def node(self, content: Any, x: Value, gives: Shape, role: str) -> Node:
        """Makes a node with the module's name, and in a module with children also the role."""
        is_layer = self.name and all(name == "parametrizations" for name in _children(self.module))
        name = self.name if is_layer else f"{self.name}.{role}".removeprefix(".")
        return Node(name, content, [*x.sources], x.shape, gives)

    def through(self, content: Any, x: Value, output: Tensor, role: str) -> Value:
        """Passes `x` through a new node. If that changes the shape, the axes must be in order."""
        is_same = output.shape == x.meta.shape
        axes = x.axes if is_same else in_order(x.lead, output.dim() - len(x.lead))
        gives = Value((), output, axes).shape
        return Value((self.node(content, x, gives, role),), output, axes)

    def expect(self, x: Value, count: int, names: str) -> None:
        if not x.is_in_order or len(x.shape) != count:
            raise self.refusal(
                f"gets {list(x.shape)} for each step and sample, and NIR's takes [{names}]",
                "Give it that shape, after time and batch.",
            )


def _children(module: nn.Module) -> list[str]:
    own = ("surrogate_function", "neuron", *["delay"] * isinstance(module, Recurrent))
    return [name for name, _ in module.named_children() if name not in own]


def refusal(where: str, fault: str, cure: str) -> NirError:
    return NirError(f"NIR cannot express {where}: it {fault}. {cure}")
