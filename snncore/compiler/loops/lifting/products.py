"""Finds the one matrix product in a cycle that the recurrent kernel can take."""

import re
from collections.abc import Collection, Container
from typing import NamedTuple

import torch
from torch.nn import functional

from snncore.compiler import functions, nodes
from snncore.compiler.loops.lifting import terms
from snncore.compiler.loops.lifting.cycles import fits_a_kernel
from snncore.compiler.loops.lifting.gradients import has_infinite_slope
from snncore.compiler.loops.lifting.terms import Term

_PRODUCTS = functions.named("matmul", "mm")


class Product(NamedTuple):
    """`sent @ weight.T + bias`, or with the weight itself if it `is_transposed`."""

    sent: Term
    weight: Term
    is_transposed: bool
    bias: Term | None = None


def as_product(term: Term) -> Product | None:
    given = term.inputs
    if term.kwargs or len(given) < 2:
        return None
    if term.op is functional.linear:
        return Product(given[0], given[1], False, *given[2:])
    if term.op in _PRODUCTS:
        return Product(given[0], given[1], True)
    equation = term.args[0] if term.op is torch.einsum and len(given) == 2 else ""
    found = re.fullmatch(r"(\w)(\w),(\w\w)->\1(\w)", str(equation).replace(" ", ""))
    if found and len({*found.group(1, 2, 4)}) == 3 and {*found[3]} == {*found.group(2, 4)}:
        return Product(given[0], given[1], found[3][0] == found[2])
    return None


def recurrent_product(cycle: Collection[Term], own: Container[Term]) -> Term | None:
    """The product, if all else is elementwise, and it multiplies what the last step has left."""
    others = [term for term in cycle if not fits_a_kernel(term)]
    if len(others) != 1 or (product := as_product(others[0])) is None:
        return None
    sent, weight, _, bias = product
    shape = sent.value.shape
    if len(shape) != 2 or not nodes.are_all_equal(weight.value.shape, (shape[1], shape[1])):
        return None
    if weight in own or bias in own or not weight.value.is_floating_point():
        return None
    if not all(nodes.are_all_equal(term.value.shape, shape) for term in cycle):
        return None
    sources = sending(product, own)
    # The kernel computes them a second time, a step early and so also after the last.
    if has_infinite_slope(sources) or any(term.draws for term in sources):
        return None
    return others[0] if all(term in cycle and term is not others[0] for term in sources) else None


def sending(product: Product, own: Container[Term]) -> list[Term]:
    """The terms that the product's input is computed from, within a step."""
    return terms.cone([product.sent], lambda term: [x for x in term.inputs if x in own])
