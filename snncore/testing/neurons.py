"""Every neuron, reset and dtype, and each gradient on its own."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

import snncore
from snncore.testing.case import Case, case
from snncore.testing.oracle import (
    DTYPES,
    around,
    assert_matches,
    fatigue,
    fatigue_params,
    loop,
    real_dtype,
    require,
    state_names,
    uniform,
)

# A class, its fixed options, and the values of its learnable parameters.
_Variant = tuple[Any, dict[str, Any], dict[str, float]]

FIRING: dict[type[snncore.Neuron], dict[str, float]] = {
    snncore.IF: {},
    snncore.LIF: {"tau": 2.3},
    snncore.PLIF: {"w": 0.3},
    snncore.QIF: {"tau": 2.3, "v_c": 0.8, "a0": 0.2, "v_rest": 0.1},
    snncore.EIF: {"tau": 2.3, "delta_T": 0.7, "theta_rh": 1.5, "v_rest": 0.1},
    snncore.Izhikevich: {"tau": 2.3, "v_c": 0.8, "a0": 0.2, "tau_w": 3.1, "a": 0.2, "b": 0.1},
    snncore.SynapticLIF: {"alpha": 0.3, "beta": 0.6},
}
ADAPTIVE = {"alpha": 0.4, "beta": 0.7, "a": 0.1, "b": 0.3, "v_threshold": 0.6}
VARIANTS: list[_Variant] = [
    (cls, {"v_reset": None, "detach_reset": detach}, learned | {"v_threshold": 0.9} | reset)
    for cls, learned in FIRING.items()
    for reset in ({"v_reset": -0.1}, {})
    for detach in (False, True)
] + [
    (snncore.LIF, {"decay_input": False}, {"tau": 1.7, "v_reset": 0.1}),
    (snncore.PLIF, {"decay_input": False, "v_reset": None}, {"w": 0.3}),
    (snncore.AdaptiveLIF, {"detach_reset": False}, ADAPTIVE),
    (snncore.AdaptiveLIF, {"detach_reset": True}, ADAPTIVE),
    (snncore.IntegerLIF, {"levels": 1}, {"decay": 0.3}),
    (snncore.IntegerLIF, {}, {"decay": 0.3}),
    (snncore.LeakyIntegrator, {}, {"tau": 2.3}),
]
# There are five shapes, so that each dtype meets a different one from case to case.
SHAPES = [(7, 3, 33), (4, 131, 7), (19, 5, 3), (3, 37), (8, 2, 3, 9)]


def _built_in(
    variant: _Variant, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device
) -> None:
    cls, options, learned = variant
    like: dict[str, Any] = {"device": device, "dtype": real_dtype(dtype)}
    layer = cls(**options)
    for name, value in learned.items():
        layer.params[name] = around(value, shape[-1], **like)
    spikes = assert_matches(
        layer._step,
        uniform(*shape, device=device, dtype=dtype),
        dict(layer.params),
        {name: uniform(*shape[1:], high=0.5, **like) for name in state_names(layer._step)},
        record=["h", "v"],
        exact=cls not in (snncore.PLIF, snncore.EIF),  # sigmoid and exp promise no identical bits.
        run=lambda step, x, params, state, record: layer.scan(x, state, record),
    )
    require(spikes.min() < spikes.max(), "the check's own neurons all do the same")


def _user_neuron(dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> None:
    state = {"v": uniform(*shape[1:], high=0.5, device=device), "f": around(0.1, 1, device=device)}
    params = fatigue_params(shape[-1], device=device) | {"cost": around(0.2, device=device)}
    x = uniform(*shape, device=device, dtype=dtype)
    assert_matches(fatigue, x, params, state, record=["f"])


def _gradient_through(result: str, device: torch.device) -> None:
    params = fatigue_params(5, device=device) | {"cost": around(0.2, 5, device=device)}
    assert_matches(fatigue, uniform(4, 3, 5, device=device), params, record=["h"], through=[result])


def _gradient_of(operand: str, device: torch.device) -> None:
    values: dict[str, Any] = {"decay": 0.8, "cost": 0.2, "v": 0.3}
    values[operand] = around(values[operand], 5, device=device)
    state = {"v": values.pop("v")}
    x = uniform(4, 3, 5, device=device).detach()
    assert_matches(fatigue, x, fatigue_params() | values, state)


def _inference(steps: int, device: torch.device) -> None:
    layer, x = snncore.LIF(2.3), uniform(steps, 3, 11, device=device)
    with torch.no_grad():
        expected = loop(layer._step, x, layer.params).spikes
        require(torch.equal(layer(x), expected), "the spikes differ")


def _half_precision_parameter(dtype: torch.dtype, device: torch.device) -> None:
    params = fatigue_params(5, device=device, dtype=dtype)
    assert_matches(fatigue, uniform(4, 3, 5, device=device, dtype=dtype), params)


def cases() -> Iterator[Case]:
    for (variant, dtype), shape in zip(
        itertools.product(VARIANTS, DTYPES), itertools.cycle(SHAPES)
    ):
        cls, options, learned = variant
        shown = options | ({"v_reset": learned["v_reset"]} if "v_reset" in learned else {})
        label = ", ".join([cls.__name__, *(f"{k}={v}" for k, v in shown.items()), str(dtype)])
        yield case(_built_in, variant, dtype, shape, label=label)
    yield from (case(_user_neuron, d, shape) for d in DTYPES for shape in [(5, 3, 33), (35, 7)])
    yield from (case(_gradient_through, r) for r in ("spikes", "state v", "state f", "trace h"))
    yield from (case(_gradient_of, operand) for operand in ("decay", "cost", "v"))
    yield from (case(_inference, steps) for steps in (4, 35))
    yield from (case(_half_precision_parameter, d) for d in (torch.float16, torch.bfloat16))
