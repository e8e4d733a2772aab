"""Gives equal numbers to terms that have equal values and gradients.

A loop's first step is often written apart from the others, with 0 or None for a state. Dropping the
sums with 0 and the products with 1 shows whether it is only a special case of them.
"""

import collections
import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snncore.compiler.loops.lifting import terms
from snncore.compiler.loops.lifting.calls import Custom
from snncore.compiler.loops.lifting.elementwise import COPYING, is_elementwise
from snncore.compiler.loops.lifting.terms import DETACHING, FILL, GIVEN, PUT, ROWS, Term

_FOLDING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_PRODUCTS = ("matmul", "mm", "einsum", "linear")


class Number(NamedTuple):
    value: int | float  # A float is a constant.
    gradient: int | None = None  # None if it passes none.

    @property
    def constant(self) -> float | None:
        return self.value if isinstance(self.value, float) else None


class Numbering:
    def __init__(self, steps: Iterable[Iterable[Term]]) -> None:
        self._keys: dict[Hashable, int] = {}
        self._known: dict[Term, Number] = {}
        for index, step in enumerate(steps):
            self._known |= self.evaluate(step, {}, index)

    def of(self, operand: Any) -> Number:
        """For a number, or a term of a traced step."""
        if not isinstance(operand, Term):
            return Number(float(operand))
        if operand not in self._known:
            self._known[operand] = self._number(operand, [*map(Number, operand.args)], None)
        return self._known[operand]

    def evaluate(
        self, step: Iterable[Term], leaves: Mapping[Term, Number], index: int, back: int = 0
    ) -> dict[Term, Number]:
        """Numbers the terms as step `index`, with each moving row that far `back`."""
        found, draws = dict(leaves), collections.Counter[Hashable]()

        def number_of(argument: Any) -> Any:
            if not isinstance(argument, Term):
                return argument
            return found[argument] if argument in found else self.of(argument)

        for term in (each for each in step if each not in found):
            arguments = [*map(number_of, term.arguments)]
            if term.op is ROWS or (term.op is PUT and back):
                arguments[2] -= back
            found[term] = self._number(term, arguments, None)
            if term.draws:  # Each draw is new.
                draws[found[term].value] += 1
                found[term] = self._number(term, arguments, (index, draws[found[term].value]))
        return found

    def _intern(self, *key: Hashable) -> int:
        # No float equals an odd integer of this size.
        return self._keys.setdefault(key, (1 << 60) + 2 * len(self._keys) + 1)

    def _number(self, term: Term, arguments: list[Any], draw: Hashable) -> Number:
        if term.op is FILL:
            return Number(float(term.args[0]))
        if term.op is GIVEN:
            identity = self._intern(term)
            return Number(identity, identity if term.needs_grad else None)
        if is_pointwise := is_elementwise(term):
            arguments = [Number(float(x)) if terms.is_number(x) else x for x in arguments]
        if (simpler := _simplified(term, arguments, is_pointwise)) is not None:
            return simpler
        given = [each for each in arguments if isinstance(each, Number)]
        form = (torch.select, term.form[1]) if term.op is ROWS else term.form  # type: ignore[index]
        values = [x.value if isinstance(x, Number) else terms.literal_key(x) for x in arguments]
        shapes = () if is_pointwise else [str(getattr(x.value, "shape", "")) for x in term.inputs]
        is_double = getattr(term.value, "dtype", None) == torch.float64
        value: int | float = self._intern(form, is_double, draw, *values, *shapes)
        gradients = [each.gradient for each in given]
        is_tracked = term.is_differentiable and any(gradients)
        gradient = self._intern(value, *gradients) if is_tracked else None
        if isinstance(term.op, Custom) and not term.draws:
            # Where nothing needs a gradient, Dynamo traces only its forward.
            body = term.op.forward
            pairs = zip(body.parameters, arguments, strict=True)
            leaves = {name: Number(x.value) for name, x in pairs if isinstance(name, Term)}
            value = self.evaluate(body.terms, leaves, 0)[term.op.result].value
        return Number(value, gradient)


def _simplified(term: Term, arguments: list[Any], is_pointwise: bool) -> Number | None:
    given = [each for each in arguments if isinstance(each, Number)]
    if term.op in DETACHING:
        return Number(given[0].value)
    if term.name in _PRODUCTS and len(given) == 2 and 0 in (each.constant for each in given):
        return Number(0.0)
    if not is_pointwise:
        return None
    if term.op in COPYING or (term.op is Tensor.to and _is_exact(term, given[0])):
        return given[0]
    if len(given) != 2 or len(arguments) != 2:
        return None
    (a, b), name = given, term.name
    if name in _FOLDING and a.constant is not None and b.constant is not None:
        is_exact = term.value.dtype == torch.float64 or {a.constant, b.constant} & {0, 1}
        return Number(_FOLDING[name](a.constant, b.constant)) if is_exact else None
    if name in ("div", "truediv"):
        return a if b.constant == 1 or (a.constant == 0 and b.constant) else None
    if name == "mul" and (a.constant == 0 or b.constant == 1):
        return a
    if (name == "mul" and (b.constant == 0 or a.constant == 1)) or (name, a.constant) == ("add", 0):
        return b
    return a if name in ("add", "sub") and b.constant == 0 else None


def _is_exact(cast: Term, given: Number) -> bool:
    old, new = cast.args[0].value.dtype, cast.value.dtype
    return given.constant in (0, 1) or (new != torch.bool and torch.promote_types(old, new) == new)
