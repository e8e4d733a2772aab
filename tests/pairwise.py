"""Chooses the part of a matrix of cases that every test run has."""

import itertools

import pytest
import torch


def marks(is_quick=False):
    """For a test that always runs on a GPU, and elsewhere needs `-m long` unless it is quick."""
    return [pytest.mark.long, *[pytest.mark.quick] * (is_quick or torch.cuda.is_available())]


# Beside sm_75 and sm_90, which every run compiles for.
OTHER_ARCHITECTURES = [pytest.param(each, marks=marks()) for each in (80, 86, 89, 120)]


def _covering(rows):
    """Some of the rows, which together have all the pairs. `rows` maps each to its pairs."""
    uncovered, chosen = set().union(*rows.values()), set()
    # First the rows that cover the most new pairs.
    for least in range(max(map(len, rows.values())), 0, -1):
        for row, pairs in rows.items():
            if len(pairs & uncovered) >= least:
                chosen.add(row)
                uncovered -= pairs
    return chosen


def product(*axes):
    """Each combination, as parameters. Every run has a subset in which any two values meet."""
    rows = {row: {*itertools.combinations(enumerate(row), 2)} for row in itertools.product(*axes)}
    quick = _covering(rows)
    return [pytest.param(*row, marks=marks(row in quick)) for row in rows]


def _pairs(backend, case):
    """Every two of its backend, check and settings, such as (triton, float16)."""
    check, _, settings = case.name.removesuffix("]").partition("[")
    settings = settings.split(", ")
    pairs = set(itertools.combinations([backend, check, *settings], 2))
    if backend == "numba" and check in ("built_in", "surrogate", "gradient_of", "gradient_through"):
        # Numba takes seconds to compile a CPU kernel, and no backend names a neuron, a surrogate,
        # an operand or a result. So it meets each of the check's other settings, but not each name.
        return pairs - {(backend, settings[0])} | {(backend, check, one) for one in settings[1:]}
    return pairs


def matrix(backends, cases):
    """Each backend with each case, as parameters. `-m long` runs them all, and so does a GPU.

    Other runs have a subset in which every such pair still meets.
    The reference is the quickest, so it takes the pairs that need no particular backend.
    """
    names = dict.fromkeys(["reference", *backends])
    rows = {(name, case): _pairs(name, case) for name in names for case in cases}
    quick = _covering(rows)
    return [
        pytest.param(*row, id=f"{row[0]}-{row[1].name}", marks=marks(row in quick))
        for row in rows
        if row[0] in backends
    ]
