"""Operations that stand for several nodes of Dynamo's graph."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor
from torch.fx import Node

from snncore.compiler.loops.lifting.terms import Term, cone, literal_key
from snncore.program.program import Program


@dataclasses.dataclass(frozen=True)
class OnCopy:
    """An in-place function that has no out-of-place twin."""

    function: Callable[..., Any]

    def __post_init__(self) -> None:
        vars(self)["__name__"] = self.function.__name__.rstrip("_")  # It shows whether it draws.

    def __call__(self, target: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        self.function(copy := target.clone(), *args, **kwargs)
        return copy


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """One pass of an autograd.Function."""

    parameters: list[Any]  # A term for each tensor. The others are literals in its terms.
    results: list[Any]

    @property
    def terms(self) -> list[Term]:
        roots = [each for each in self.results if isinstance(each, Term)]
        return cone(roots, lambda term: term.inputs)

    @property
    def key(self) -> Hashable:
        given = [each for each in self.parameters if isinstance(each, Term)]
        places = {term: place for place, term in enumerate(dict.fromkeys([*given, *self.terms]))}

        def key_of(value: Any) -> Hashable:
            return places[value] if isinstance(value, Term) else literal_key(value)

        def line(term: Term) -> Hashable:
            dtype = None if term in given else getattr(term.value, "dtype", None)
            return term.form, dtype, *map(key_of, term.arguments)

        return *map(line, places), *map(key_of, self.results)


@dataclasses.dataclass(frozen=True)
class Custom:
    """One result of an autograd.Function. `forward` gives all of them, and then what it saves."""

    key: Hashable
    place: int
    forward: Body = dataclasses.field(compare=False)
    backward: Body = dataclasses.field(compare=False)
    call: Node = dataclasses.field(compare=False)
    __name__ = "custom"

    @property
    def result(self) -> Term:
        result: Term = self.forward.results[self.place]
        return result


@dataclasses.dataclass(frozen=True)
class NeuronStep:
    """One result of one step of a neuron of ours. It takes the inputs, states and parameters."""

    program: Program
    backend: str | None
    place: int  # Among the output, the traces and the next states.
    __name__ = "neuron"
