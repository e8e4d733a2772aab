"""Recurrent layers, against a loop that multiplies by the weight at each step.

Weights lie on a grid of 1/256, so that sums of spikes are exact in any order.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import snncore
from snncore.testing.case import Case, case
from snncore.testing.lengths import each_sample_alone
from snncore.testing.oracle import (
    DTYPES,
    Device,
    Inputs,
    Step,
    Values,
    around,
    as_tuple,
    assert_matches,
    fatigue,
    fatigue_params,
    loop,
    real_dtype,
    require,
    uniform,
)


def on_grid(
    rows: int, size: int, device: Device = "cpu", dtype: torch.dtype = torch.float32
) -> Tensor:
    weight: Tensor = (torch.randn(rows, size) * 0.5 / size**0.5 * 256).round() / 256
    return weight.to(device, dtype).requires_grad_()


def loop_with_feedback(
    step: Step,
    x: Inputs,
    params: Values,
    state: Values | None = None,
    record: Sequence[str] = (),
    into: Sequence[int] = (0,),
) -> snncore.Result:
    """The oracle of a recurrent layer. `params["recurrent"]` is the weight, and sets the dtype.

    Any `params["taps"]` filter the feedback.
    """
    first, params, state = as_tuple(x)[0], dict(params), dict(state or {})
    weight, real, size = params.pop("recurrent"), real_dtype(first.dtype), first.shape[2]
    wide, steps, taps = weight.to(real), [], params.pop("taps", None)
    shape = (*first.shape[1:], *([] if taps is None else [len(taps)]))
    feedback = first.new_zeros(shape, dtype=real) + state.pop("feedback", 0)
    for now in zip(*(each.to(real).expand(first.shape) for each in as_tuple(x)), strict=True):
        sent = feedback if taps is None else (feedback * taps.flip(0).movedim(0, -1)).sum(-1)
        product = _rounded(_rounded(sent, weight.dtype) @ wide.t(), weight.dtype)
        inputs = list(now)
        for place, current in zip(into, product.split(size, 1), strict=True):
            inputs[place] = inputs[place] + current
        steps.append(loop(step, tuple(each[None] for each in inputs), params, state, record))
        state, last = steps[-1].state, _rounded(steps[-1].spikes[0], first.dtype)
        feedback = last if taps is None else torch.cat([feedback[..., 1:], last[..., None]], -1)
    traces = {name: torch.cat([each.traces[name] for each in steps]) for name in record}
    spikes = torch.cat([each.spikes for each in steps]).to(first.dtype)
    return snncore.Result(spikes, state | {"feedback": feedback}, traces)


def _rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds a value, but not its gradient."""
    return value + (value.to(dtype).to(value.dtype) - value).detach()


def scan_with_feedback(
    step: Step, x: Inputs, params: Values, state: Values | None = None, **options: Any
) -> snncore.Result:
    own = dict(params)
    options |= {name: own.pop(name) for name in ("recurrent", "taps") if name in own}
    return snncore.scan(step, x, own, state, **options)


def assert_matches_loop(
    step: Step,
    x: Inputs,
    params: Values,
    state: Values | None = None,
    record: Sequence[str] = (),
    **options: Any,
) -> Tensor:
    # Each gradient passes through the product, and is as exact as that.
    options = {"run": scan_with_feedback, "oracle": loop_with_feedback} | options
    narrowest = min(as_tuple(x)[0].dtype, params["recurrent"].dtype, key=lambda d: d.itemsize)
    return assert_matches(step, x, params, state, record, gradient_dtype=narrowest, **options)


def _params(size: int, device: torch.device, dtype: torch.dtype = torch.float32) -> dict[str, Any]:
    own = fatigue_params(size, device=device, dtype=real_dtype(dtype))
    return own | {"recurrent": on_grid(size, size, device, dtype)}


def _recurrent(dtype: torch.dtype, shape: tuple[int, int, int], device: torch.device) -> None:
    x = uniform(*shape, high=0.8, device=device, dtype=dtype)
    spikes = assert_matches_loop(fatigue, x, _params(shape[2], device, dtype), through=["spikes"])
    require(len(x) < 5 or spikes.any(), "the check's own neurons never fire")


def _recurrent_states(dtype: torch.dtype, device: torch.device) -> None:
    """Checks a feedback that is not binary, and parameters in each possible layout."""
    like: dict[str, Any] = {"device": device, "dtype": real_dtype(dtype)}
    x = uniform(7, 3, 20, high=0.8, device=device, dtype=dtype)
    params = _params(20, device, dtype) | {"cost": around(0.2, 3, 1, **like)}
    feedback = (torch.randint(-8, 8, (3, 20)) / 4).to(**like).requires_grad_()
    state = {"v": uniform(3, 20, high=0.5, **like), "f": around(0.1, **like), "feedback": feedback}
    assert_matches_loop(fatigue, x, params, state, record=["h", "f"])


def _recurrent_lengths(dtype: torch.dtype, device: torch.device) -> None:
    lengths, params = [9, 0, 1, 4, 8], _params(36, device, dtype)
    x = uniform(9, len(lengths), 36, high=0.8, device=device, dtype=dtype)
    given = torch.tensor(lengths, device=device)
    x.detach()[torch.arange(len(x), device=device)[:, None] >= given] = math.nan
    feedback = torch.randint(2, (len(lengths), 36)).to(device, real_dtype(dtype)).requires_grad_()
    run = functools.partial(scan_with_feedback, lengths=given)
    oracle = functools.partial(each_sample_alone, lengths, loop=loop_with_feedback)
    assert_matches_loop(fatigue, x, params, {"feedback": feedback}, ["h"], run=run, oracle=oracle)


def _recurrent_rates(device: torch.device) -> None:
    """Checks an output that is not binary."""

    def step(x: Tensor, v: Tensor, *, decay: Tensor) -> Any:
        v = decay * v + x
        return torch.tanh(v), v

    x = (uniform(6, 5, 40, device=device).detach() - 1).requires_grad_()
    weight = (torch.randn(40, 40) / 8).to(device).requires_grad_()
    params = {"decay": around(0.5, 40, device=device), "recurrent": weight}
    assert_matches_loop(step, x, params, exact=False)


def _recurrent_counts(dtype: torch.dtype, device: torch.device) -> None:
    x = uniform(6, 5, 24, device=device, dtype=dtype)
    params = {"decay": 0.5, "levels": 4, "recurrent": on_grid(24, 24, device, dtype)}
    assert_matches_loop(snncore.steps.integer, x, params)


def _recurrent_sums(size: int, device: torch.device) -> None:
    """Checks that the summed input is as exact as float32 allows, with any weights."""

    def step(x: Tensor, *, surrogate: Any) -> Any:
        return surrogate(x - 1), {"summed": x}

    x, weight = torch.randn(5, 9, size).to(device), (torch.randn(size, size) / 4).to(device)
    params = {"surrogate": snncore.surrogate.ATan()}
    spikes, _, traces = snncore.scan(step, x, params, record=["summed"], recurrent=weight)
    expected = x[1:].double() + spikes[:-1].double() @ weight.double().t()
    error = (traces["summed"][1:] - expected).norm() / expected.norm()
    require(error < 1e-6, f"the summed input is off by {error:.3g} of its norm")


def _recurrent_layout(name: str, device: torch.device) -> None:
    x, params = uniform(4, 3, 24, high=1.5, device=device), _params(24, device)
    if name == "time innermost":
        x = x.detach().permute(1, 2, 0).contiguous().permute(2, 0, 1).requires_grad_()
    elif name == "unaligned":
        x = uniform(4, 3, 25, high=1.5, device=device).detach()[..., 1:].requires_grad_()
        params["recurrent"] = on_grid(24, 25, device).detach()[:, 1:].requires_grad_()
    else:
        params["recurrent"] = params["recurrent"].detach().t().requires_grad_()
    assert_matches_loop(fatigue, x, params)


def _recurrent_autocast(dtype: torch.dtype, device: torch.device) -> None:
    def run(step: Step, x: Inputs, params: Values, *others: Any, **options: Any) -> Any:
        with torch.autocast(device.type, torch.bfloat16):
            wide = {**params, "recurrent": params["recurrent"].float()}
            return scan_with_feedback(step, x, wide, *others, **options)

    x = uniform(6, 3, 40, high=1.5, device=device, dtype=dtype)
    assert_matches_loop(fatigue, x, _params(40, device, torch.bfloat16), run=run)


def _recurrent_members(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    """Checks layers that `vmap` stacks. They share one parameter, and differ in all else."""
    members, size, real = shape[1], shape[3], real_dtype(dtype)
    like: dict[str, Any] = {"device": device, "dtype": real}
    params = _params(size, device, dtype) | {"cost": around(0.2, members, 1, 1, **like)}
    weight = on_grid(members * size, size, device, dtype).detach().view(members, size, size)
    params["recurrent"] = weight.requires_grad_()
    state = {"feedback": torch.randint(2, shape[1:]).to(**like).requires_grad_()}

    def over_members(map_it: Any, scan: Any, step: Step, x: Any, *given: Any, **_: Any) -> Any:
        def one(x: Tensor, cost: Tensor, weight: Tensor, last: Tensor) -> Any:
            result = scan(step, x, params | {"cost": cost, "recurrent": weight}, {"feedback": last})
            return result.spikes, *result.state.values()

        tensors = x.transpose(0, 1), params["cost"], weight, state["feedback"]
        spikes, *states = map_it(one)(*tensors)
        return snncore.Result(spikes, dict(zip(("v", "f", "feedback"), states, strict=True)), {})

    def in_turn(one: Any) -> Any:
        return lambda *given: [*map(torch.stack, zip(*map(one, *given), strict=True))]

    run = functools.partial(over_members, torch.vmap, scan_with_feedback)
    oracle = functools.partial(over_members, in_turn, loop_with_feedback)
    x = uniform(*shape, high=0.8, device=device, dtype=dtype)
    assert_matches_loop(fatigue, x, params, state, run=run, oracle=oracle)


def conductances(exc: Tensor, gate: Tensor, inh: Tensor, v: Tensor, *, surrogate: Any) -> Any:
    h = 0.8 * v + exc * gate - inh * (v + 0.5)
    s = surrogate(h - 1)
    return s, h * (1 - s)


def _recurrent_into(into: str, dtype: torch.dtype, device: torch.device) -> None:
    like: dict[str, Any] = {"device": device, "dtype": dtype}
    names, gate = into.split("+"), (torch.rand(1, 3, 24) < 0.8).to(device)
    x = (uniform(6, 3, 24, **like), gate, uniform(6, 1, 24, high=0.3, **like))
    weight = on_grid(24 * len(names), 24, **like)
    params = {"surrogate": snncore.surrogate.ATan(), "recurrent": weight}
    places = [("exc", "gate", "inh").index(name) for name in names]
    run = functools.partial(scan_with_feedback, into=names)
    oracle = functools.partial(loop_with_feedback, into=places)
    state = {"feedback": torch.randint(2, (24,)).to(device, real_dtype(dtype)).requires_grad_()}
    assert_matches_loop(conductances, x, params, state, run=run, oracle=oracle)


def cases() -> Iterator[Case]:
    yield from (case(_recurrent, dtype, (19, 5, 36)) for dtype in DTYPES)
    for shape in ((1, 2, 8), (3, 1, 1), (4, 19, 7), (5, 11, 200), (5, 3, 360)):
        yield case(_recurrent, torch.float32, shape)
    for check in (_recurrent_states, _recurrent_lengths, _recurrent_counts, _recurrent_autocast):
        yield from (case(check, dtype) for dtype in (torch.float32, torch.bfloat16))
    yield case(_recurrent_rates)
    yield case(_recurrent_members, (5, 3, 11, 37), torch.float32)
    yield case(_recurrent_members, (4, 2, 3, 72), torch.bfloat16)
    yield from (case(_recurrent_sums, size) for size in (50, 720))
    for name in ("time innermost", "unaligned", "transposed weight"):
        yield case(_recurrent_layout, name)


def cases_with_inputs() -> Iterator[Case]:
    yield from (case(_recurrent_into, into, torch.float32) for into in ("inh", "inh+exc"))
    yield case(_recurrent_into, "exc+inh", torch.bfloat16)
