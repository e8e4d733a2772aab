"""Where one backward pass for all steps would differ from one for each step."""

from collections.abc import Iterable

from snncore.compiler.loops.lifting.calls import Custom
from snncore.compiler.loops.lifting.terms import FILL, Term

# The operations that are linear in their first argument alone, in all, or in any one at a time.
_IN_THE_FIRST = {
    *("alias", "clone", "detach", "to", "expand", "reshape", "neg", "sum", "mean", "select"),
    *("getitem", "t", "transpose", "permute", "div", "truediv", "flip", "repeat"),
}
_IN_ALL = {"add", "sub", "cat", "stack"}
_IN_ANY = {"mul", "matmul", "mm", "bmm", "einsum"}
# Each has an infinite slope somewhere.
_SINGULAR = {
    *("sqrt", "rsqrt", "log", "log2", "log10", "log1p", "logit", "reciprocal", "norm", "std"),
    *("vector_norm", "acos", "asin", "atanh", "acosh", "atan2", "xlogy", "cdist", "angle"),
}


def is_linear(custom: Custom, results: int) -> bool:
    """Whether its backward only scales and sums the gradients of its results."""
    body = custom.backward
    linear = {each for each in body.parameters[:results] if isinstance(each, Term)}
    depending = {*linear}

    def holds(value: object) -> bool:
        if isinstance(value, Term):
            return value in linear or (value.op is FILL and value.args[0] == 0)
        return value is None or value == 0

    for term in body.terms:
        if term in linear or not (used := [x for x in term.inputs if x in depending]):
            continue
        depending.add(term)
        name, given = term.name, term.arguments
        choices = given[1:] if name == "where" else given[::2] if name == "masked_fill" else None
        if linear.issuperset(used) and (
            (name in _IN_THE_FIRST and used == given[:1])
            or (name in _IN_ANY and len(used) == 1)
            or (
                name in _IN_ALL
                and all(map(holds, term.inputs if name in ("cat", "stack") else given[:2]))
            )
            or (choices is not None and all(map(holds, choices)))
        ):
            linear.add(term)
    return all(map(holds, body.results))


def has_infinite_slope(terms: Iterable[Term]) -> bool:
    """A step that autograd would skip gets a gradient of 0 here, and 0 times infinity is NaN."""
    return any(term.needs_grad and _is_singular(term) for term in terms)


def _is_singular(term: Term) -> bool:
    other = term.arguments[1] if term.arguments[1:] else None
    if term.name in ("div", "truediv", "true_divide"):
        return isinstance(other, Term) and other.needs_grad
    if term.name == "pow":
        return isinstance(other, Term) or not (isinstance(other, int | float) and other >= 1)
    return term.name.removeprefix("linalg_") in _SINGULAR
