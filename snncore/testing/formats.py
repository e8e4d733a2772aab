"""Each format of a `Precision`, in each role, against the step function on rounding numbers."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import snncore
from snncore import Precision
from snncore.testing.case import Case, case
from snncore.testing.oracle import (
    Step,
    Values,
    around,
    assert_close,
    fatigue,
    fatigue_params,
    loop,
    real_dtype,
    require,
    uniform,
)

NARROW = (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2)
# Around each format's ties, its smallest numbers and its largest.
_EDGES = (
    *(0.0, 0.5, 1.0625, 1.0625001, 1.125, 1.1875, 1.375, 1 + 2**-8, 1 + 2**-11, 1 + 3 * 2**-11),
    *(2**-9, 2**-10, 1.01 * 2**-10, 2**-16, 2**-17, 1.5 * 2**-17, 2**-24, 2**-25, 2.9, 255, 256),
    *(448, 464, 465, 1e3, 57344, 61439, 61440, 65504, 65519, 65520, 3.4e38, math.inf, math.nan),
)


def convert(value: Tensor, dtype: torch.dtype) -> Tensor:
    value = value.detach() if dtype == torch.float64 else value.detach().float()
    if dtype == torch.uint8:
        return torch.where(value > 0, value.clamp(max=255), 0).to(dtype)
    return (value.clamp(-448, 448) if dtype == torch.float8_e4m3fn else value).to(dtype)


def _round(value: Tensor, forward: torch.dtype | None, backward: torch.dtype | None) -> Tensor:
    near = convert(value, forward).to(value.dtype) if forward else value.detach()
    result = near + (value - value.detach())
    if backward and result.requires_grad:
        result.register_hook(lambda g: g if g is None else convert(g, backward).to(g.dtype))
    return result


def _operator(function: Callable[..., Tensor], *, swap: bool = False) -> Callable[..., "_Rounding"]:
    return lambda self, other: self.compute(function, *((other, self) if swap else (self, other)))


class _Rounding:
    """A tensor that rounds its value and its gradient. `x` is None if it is made of parameters."""

    def __init__(self, value: Tensor, precision: Precision, x: Tensor | None) -> None:
        self.precision, self.x = precision, x
        self.value = _round(value, precision.forward, None if x is None else precision.backward)

    def used_by(self, x: Tensor | None) -> Tensor:
        if x is None:
            return self.value
        return _round(self.value.expand_as(x), None, self.precision.backward)

    def compute(self, function: Callable[..., Tensor], *operands: Any) -> "_Rounding":
        x = next((v.x for v in operands if isinstance(v, _Rounding) and v.x is not None), None)
        tensors = (v.used_by(x) if isinstance(v, _Rounding) else v for v in operands)
        return _Rounding(function(*tensors), self.precision, x)

    def detach(self) -> "_Rounding":
        return self.compute(Tensor.detach, self)

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, swap=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, swap=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, swap=True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, swap=True)


def rounded_loop(
    step: Step, x: Tensor, params: Values, state: Values, record: list[str], precision: Precision
) -> snncore.Result:
    """`loop` under a precision, for a step of + - * / and surrogates. `state` is complete."""

    def wrap(value: Any) -> Any:
        if isinstance(value, snncore.Surrogate):
            return lambda u: u.compute(value, u)
        return _Rounding(value, precision, None) if isinstance(value, Tensor) else value

    def rounded_step(x: Tensor, *states: Tensor, **params: Any) -> Any:
        given = (_Rounding(value, precision, x) for value in (x, *states))
        *results, extras = step(*given, **{name: wrap(value) for name, value in params.items()})
        recorded = dict(zip(state, results[1:], strict=True)) | extras
        traces = {f"{name} trace": recorded[name].used_by(x) for name in record}
        return *(result.used_by(x) for result in results), traces

    rounded_step.__wrapped__ = step  # type: ignore[attr-defined]
    inputs = _round(x.to(real_dtype(x.dtype)), precision.storage, None)
    spikes, final, traces = loop(
        rounded_step, inputs, params, state, [f"{n} trace" for n in record]
    )

    def store(value: Tensor, dtype: torch.dtype) -> Tensor:
        return value.to(dtype) if dtype.itemsize > 1 else convert(value, dtype)

    stored = (store(trace, precision.storage or inputs.dtype) for trace in traces.values())
    return snncore.Result(
        store(spikes, precision.spikes or x.dtype), final, dict(zip(record, stored, strict=True))
    )


def _require_same(actual: Tensor, expected: Tensor, what: str) -> None:
    kinds = [(tensor.dtype, tensor.requires_grad) for tensor in (actual, expected)]
    require(kinds[0] == kinds[1], f"{what} is {kinds[0]}, and should be {kinds[1]}")
    a, b = actual.detach().double(), expected.detach().double()
    require(((a == b) | a.isnan() & b.isnan()).all(), f"{what} differs in a bit")


def _precision(precision: Precision, steps: int, dtype: torch.dtype, device: torch.device) -> None:
    like: dict[str, Any] = {"device": device, "dtype": real_dtype(dtype)}
    # On a GPU, wide enough for vector loads.
    shape = (steps, 1 << 15 if device.type == "cuda" else 3, 24)
    x = uniform(*shape, device=device, dtype=dtype)
    params = fatigue_params(24, **like) | {"cost": around(0.2, **like)}
    state: Values = {"v": uniform(*shape[1:], high=0.5, **like), "f": 0.1}
    results = (
        snncore.scan(fatigue, x, params, state, record=["h"], precision=precision),
        rounded_loop(fatigue, x, params, state, ["h"], precision),
    )
    actual, expected = ([r.spikes, r.traces["h"], *r.state.values()] for r in results)
    for name, a, b in zip(("spikes", "the trace", "v", "f"), actual, expected, strict=True):
        _require_same(a, b, name)
    leaves = {"x": x, "decay": params["decay"], "cost": params["cost"], "v": state["v"]}
    weights = [torch.rand(t.shape).to(t) for t in expected if t.requires_grad]
    got, wanted = (
        torch.autograd.grad([t for t in side if t.requires_grad], [*leaves.values()], weights)
        for side in (actual, expected)
    )
    for name, a, b in zip(leaves, got, wanted, strict=True):
        assert_close(a, b, f"the gradient of {name}")


def _edges_of(role: str, dtype: torch.dtype, device: torch.device) -> None:
    edges = torch.tensor([_EDGES, [-edge for edge in _EDGES]], device=device)
    x = edges.clone().requires_grad_()
    output = snncore.scan(_identity, x, precision=Precision(**{role: dtype})).spikes
    expected = convert(edges, dtype)
    if role == "spikes":
        require(output.dtype == dtype, f"the output is {output.dtype}")
    elif role == "backward":
        (output,) = torch.autograd.grad(output, x, edges)
    else:
        (gradient,) = torch.autograd.grad(output, x, edges)
        _require_same(gradient, edges, "the gradient, which rounding must let through,")
    _require_same(output.detach().double(), expected.double(), "the rounding")


def _identity(x: Tensor) -> Tensor:
    return x


def cases() -> Iterator[Case]:
    half, single = torch.float16, torch.float32
    for role in ("storage", "forward", "backward", "spikes"):
        for dtype in NARROW + ((torch.uint8, torch.bool) if role == "spikes" else ()):
            yield case(_precision, Precision(**{role: dtype}), 5, single)
            yield case(_edges_of, role, dtype)
    yield case(_precision, Precision(torch.float8_e4m3fn, half, torch.bfloat16, half), 35, single)
    yield case(_precision, Precision(torch.float8_e5m2, spikes=single), 19, torch.bfloat16)
    yield case(_precision, Precision(half, spikes=torch.float64), 3, torch.bfloat16)
    yield case(_precision, Precision(single, single, single, single), 3, torch.float64)
    yield case(_precision, Precision(forward=half), 3, torch.float64)
