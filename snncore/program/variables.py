"""The names of a program's variables. They are generated here, and no code takes one apart.

Every variable holds one value for each neuron:

    x, x1        the inputs at this step                       t7   a temporary
    y, r0        the output and the traces at this step        a0   a sum over time
    i0, s0, f0   a state's initial, current and final value    p0   a parameter
    k, b         the first input's copy, and the packed output
    l0, l1, c0   the sample's length, the number of steps, and this step's index
    u0           whether a gradient has reached that state
    q0           a recurrent current at the first step; after that it is one more input
    z0, z1       the halves of the seed, until a call makes them parameters
    n0, c1       the indices of the neuron and of this step, as integers, for random numbers
    d*           the gradient of *
"""

import functools

FIRST_INPUT, OUTPUT, INPUT_COPY, BITS_OUTPUT = "x", "y", "k", "b"
LENGTH, STEP_COUNT, CLOCK = "l0", "l1", "c0"
SEEDS, NEURON_INDEX, TIME_INDEX = ("z0", "z1"), "n0", "c1"


@functools.cache
def numbered(prefix: str, count: int) -> tuple[str, ...]:
    return tuple(f"{prefix}{index}" for index in range(count))


@functools.cache
def input_names(count: int) -> tuple[str, ...]:
    return (FIRST_INPUT, *numbered(FIRST_INPUT, count)[1:])


def state_names(count: int) -> tuple[str, ...]:
    return numbered("s", count)


def param_names(count: int) -> tuple[str, ...]:
    return numbered("p", count)


def gradient_of(name: str) -> str:
    return f"d{name}"
