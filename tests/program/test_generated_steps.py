"""Random step functions, from every operation that a step may use, against autograd."""

import inspect

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from torch.nn import functional

import snncore
from snncore.program.decompositions import DECOMPOSITIONS
from snncore.testing.oracle import around, assert_matches, uniform

# Each is finite, with a finite slope, for any finite arguments.
EXACT = {
    "+": lambda a, b: a + b,
    "-": lambda a, b: a - 0.3 * b,
    "*": lambda a, b: -a * b / (1 + a * a),
    "/": lambda a, b: a / 1.7 + 0.4 / (1 + b * b),
    "detach": lambda a, b: 0.5 * a.detach() + b,
    "where": lambda a, b: torch.where(a > b, a, 0.3 - b),
    "comparisons": lambda a, b: (a <= 0.4) * b + (a >= b).to(a) - (b < 0.1).to(b),
    "logic": lambda a, b: ((a == b) | (a > 0.2) & ~(b != 0)).to(a) + b,
    "clamp": lambda a, b: a.clamp(-0.5, 0.6) + a.clamp(max=b),
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "abs": lambda a, b: (a - 0.3).abs() - b,
    "sign": lambda a, b: a.sign() * b,
    "relu": lambda a, b: torch.relu(a - 0.2) - b,
    "floor": lambda a, b: torch.floor(1.3 * a + 0.17) + b,
    "round": lambda a, b: torch.round(1.3 * a + 0.17) - b,
    "ceil": lambda a, b: torch.ceil(1.3 * a + 0.17) - b,
    "trunc": lambda a, b: torch.div(1.3 * a + 0.17, 0.9, rounding_mode="trunc") + b,
    "hardtanh": lambda a, b: functional.hardtanh(a, -0.5, 0.6) + b,
    "masked_fill": lambda a, b: (a + b).masked_fill(a > b, 0.3) + b,
    "in place": lambda a, b: (a + b).mul_(0.3).sub_(b).clamp_(min=-0.4),
    "spike": lambda a, b: snncore.surrogate.PiecewiseQuadratic(0.7)(a - 0.4) * b,
}
ROUNDED = {
    "**": lambda a, b: (1 + a * a) ** (b / (2 + 2 * b * b)) + (1 + b**2) ** -1.5,
    "exp": lambda a, b: torch.exp(-a * a) + b,
    "log": lambda a, b: torch.log(1.5 + a * a) - b,
    "sqrt": lambda a, b: torch.sqrt(0.5 + a * a) - b,
    "tanh": lambda a, b: a * torch.tanh(b),
    "sigmoid": lambda a, b: a * b.sigmoid(),
    "softplus": lambda a, b: functional.softplus(a) - b,
    "erf": lambda a, b: a.erf() + b,
    "sin": lambda a, b: a.sin() * b,
    "cos": lambda a, b: a.cos() - b,
    "atan": lambda a, b: torch.atan(3 * a) * b,
    "expm1": lambda a, b: torch.expm1(-a * a) + b,
    "log1p": lambda a, b: torch.log1p(a * a) - b,
    "smooth spike": lambda a, b: snncore.surrogate.Sigmoid(2.0)(a - 0.4) + b,
}
OPERATIONS = EXACT | ROUNDED
STEP_SHAPE = (2, 3, 5)
# None is a plain number.
SHAPES = st.sampled_from([None, (), (1,), (5,), (3, 1), (2, 1, 5), STEP_SHAPE])
INDEX = st.integers(0, 40)


def recipes(operations):
    return st.lists(
        st.tuples(st.sampled_from(list(operations)), INDEX, INDEX), min_size=4, max_size=12
    )


def step_from(recipe, state_count, param_count):
    def step(x, *states, **params):
        values = [x, *states, *params.values()]
        # Every input reaches the output directly, so that no gradient is rounding noise alone.
        direct = sum(values[1:], x)
        for name, left, right in recipe:
            values.append(OPERATIONS[name](values[left % len(values)], values[right % len(values)]))
        mixed = sum(values[-len(recipe) :]) / (4 * len(recipe))
        bounded = [0.2 * (value + x) / (1 + (value + x).abs()) for value in values[-state_count:]]
        return direct + mixed, *bounded, {"h": values[-1] + x}

    named = inspect.Parameter
    arguments = [named(n, named.POSITIONAL_OR_KEYWORD) for n in ("x", *"uvw"[:state_count])]
    arguments += [named(name, named.KEYWORD_ONLY) for name in "pqr"[:param_count]]
    step.__signature__ = inspect.Signature(arguments)
    return step


def check(recipe, starts, shapes, steps, record, like):
    def operands(names, shapes):
        pairs = zip(names, shapes, strict=False)
        return {
            name: 0.3 if shape is None else around(0.7, *shape, **like) for name, shape in pairs
        }

    torch.manual_seed(0)
    step, x = step_from(recipe, len(starts), len(shapes)), uniform(steps, *STEP_SHAPE, **like)
    exact = all(name in EXACT for name, *_ in recipe)
    assert_matches(step, x, operands("pqr", shapes), operands("uvw", starts), record, exact=exact)


def test_every_operation_can_be_drawn():
    """The others only spell these in another way, and test_decompositions.py has each."""
    others = """add sub mul div pow neg square reciprocal ge gt le lt eq ne clamp_min clamp_max to
        type float bool contiguous clone full_like zeros_like ones_like logical_and logical_or
        logical_not leaky_relu threshold heaviside cosh true_divide rsub addcmul addcdiv frac rsqrt
        relu6 silu logical_xor"""
    others += " rand_like randn_like bernoulli normal"  # test_noise.py has these.
    assert {
        DECOMPOSITIONS[name] for name in (*OPERATIONS, *others.split()) if name in DECOMPOSITIONS
    } == {*DECOMPOSITIONS.values()}


# A last bit of `exp` may move a branch in float32, so there it keeps to the exact operations.
@pytest.mark.parametrize(
    "shard", [0, 1, *(pytest.param(shard, marks=pytest.mark.long) for shard in range(2, 30))]
)
def test_generated_steps(backend, device, shard):
    dtype, operations = (torch.float32, EXACT) if shard % 2 else (torch.float64, OPERATIONS)

    @seed(shard)
    @settings(max_examples=6 if shard < 2 else 12)
    @given(
        recipe=recipes(operations),
        starts=st.lists(SHAPES, min_size=1, max_size=3),
        shapes=st.lists(SHAPES, min_size=1, max_size=3),
        steps=st.sampled_from([2, 1, 3, 4, 17]),
        record=st.sampled_from([(), ("h",), ("u", "h")]),
    )
    def holds(recipe, starts, shapes, steps, record):
        check(recipe, starts, shapes, steps, record, {"device": device, "dtype": dtype})

    holds()


@pytest.mark.parametrize("steps", [2, 3, 18])
@pytest.mark.parametrize("reads_the_state", [False, True])
def test_an_infinite_slope_in_a_state_that_nobody_reads(backend, device, steps, reads_the_state):
    def step(x, root, delayed):
        return delayed * x, torch.sqrt(root + x) * (x > 0), root

    x = uniform(steps, 3, device=device).detach() + 0.5
    x[-2:] = 0  # `root` takes two steps to reach the output.
    x[-3:-2] = 1
    x.requires_grad_()
    states, spikes = [torch.zeros_like(x[0])] * 2, []
    for current in x:
        output, *states = step(current, *states)
        spikes.append(output)
    result = snncore.scan(step, x)
    found, expected = (
        torch.autograd.grad(y.sum() + (last.sum() if reads_the_state else 0), x)[0]
        for y, last in ((result.spikes, result.state["root"]), (torch.stack(spikes), states[0]))
    )
    assert expected.isfinite().all() != reads_the_state
    torch.testing.assert_close(found, expected, equal_nan=True)
