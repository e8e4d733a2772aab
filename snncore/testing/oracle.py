"""The step function in a plain loop under torch autograd, and the comparison against it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import snncore

Step = Callable[..., Any]
Values = Mapping[str, Any]
Device = torch.device | str
Inputs = Tensor | tuple[Tensor, ...]

# Relative norm. A 16-bit gradient is the float32 one rounded once, so it is off by an ulp at most.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
DTYPES = list(TOLERANCE)


def fatigue(x: Tensor, v: Tensor, f: Tensor, *, decay: Tensor, cost: Tensor, surrogate: Any) -> Any:
    """A neuron as a user would write it."""
    h = decay * v + x
    s = surrogate(h - (1.0 + f))
    return s, h * (1.0 - s.detach()), 0.9 * f + cost * s, {"h": h}


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def as_tuple(x: Inputs) -> tuple[Tensor, ...]:
    return x if isinstance(x, tuple) else (x,)


def state_names(step: Step, inputs: int = 1) -> list[str]:
    arguments = inspect.signature(step).parameters.values()
    return [a.name for a in arguments if a.kind is a.POSITIONAL_OR_KEYWORD][inputs:]


def loop(
    step: Step, x: Inputs, params: Values, state: Values | None = None, record: Sequence[str] = ()
) -> snncore.Result:
    x, *_ = inputs = as_tuple(x)
    dtype = real_dtype(x.dtype)
    zero = torch.zeros(x.shape[1:], dtype=dtype, device=x.device)

    def cast(value: Any) -> Any:
        is_value = isinstance(value, int | float | Tensor) and not isinstance(value, bool)
        return torch.as_tensor(value, dtype=dtype, device=x.device) if is_value else value

    params = {name: cast(value) for name, value in params.items()}
    states = {
        name: zero + cast((state or {}).get(name, 0)) for name in state_names(step, len(inputs))
    }
    outputs = []
    history: dict[str, list[Tensor]] = {name: [] for name in record}
    for current in zip(*(each.to(dtype).expand(x.shape).unbind() for each in inputs), strict=True):
        output, *rest = step(*current, *states.values(), **params)
        extras = rest.pop() if rest and isinstance(rest[-1], dict) else {}
        states = {name: zero + value for name, value in zip(states, rest, strict=True)}
        outputs.append(zero + output)
        for name in record:
            history[name].append(zero + (states | extras)[name])
    traces = {name: torch.stack(steps) for name, steps in history.items()}
    return snncore.Result(torch.stack(outputs).to(x.dtype), states, traces)


def require(condition: object, failure: str) -> None:
    """An `assert` that `python -O` does not remove."""
    if not condition:
        raise AssertionError(failure)


def assert_close(actual: Tensor, expected: Tensor, what: str = "the result") -> None:
    kinds = [(list(tensor.shape), tensor.dtype) for tensor in (actual, expected)]
    require(kinds[0] == kinds[1], f"{what} is {kinds[0]}, and should be {kinds[1]}")
    require(expected.isfinite().all(), f"{what}: the check's own values are not finite")
    error = (actual.detach().double() - expected.detach().double()).norm()
    limit = TOLERANCE[expected.dtype] * expected.detach().double().norm()
    require(error <= limit, f"{what} is off by {error:.3g}, and the limit is {limit:.3g}")


def _tensors_of(result: snncore.Result) -> dict[str, Tensor]:
    named = {"spikes": result.spikes}
    named |= {f"state {name}": value for name, value in result.state.items()}
    return named | {f"trace {name}": value for name, value in result.traces.items()}


def assert_matches(
    step: Step,
    x: Inputs,
    params: Values,
    state: Values | None = None,
    record: Sequence[str] = (),
    *,
    exact: bool = True,
    through: Sequence[str] = (),
    run: Callable[..., snncore.Result] = snncore.scan,
    oracle: Callable[..., snncore.Result] = loop,
    gradient_dtype: torch.dtype | None = None,
) -> Tensor:
    """Compare all results, and the gradients through those that `through` names (default: all)."""
    actual = _tensors_of(run(step, x, params, state, record=record))
    expected = _tensors_of(oracle(step, x, params, state, record))
    require(list(actual) == list(expected), f"the results are {list(actual)}")
    for name in expected:
        assert_close(actual[name], expected[name], name)
        require(not exact or torch.equal(actual[name], expected[name]), f"{name} differs in a bit")

    leaves = {f"x{index or ''}": series for index, series in enumerate(as_tuple(x))}
    leaves |= {**params, **{f"initial {k}": v for k, v in (state or {}).items()}}
    leaves = {name: v for name, v in leaves.items() if getattr(v, "requires_grad", False)}
    if names := [name for name in through or expected if expected[name].requires_grad]:
        # Positive, so that a sum over many neurons does not cancel into rounding noise.
        weights = [torch.rand(expected[name].shape).to(expected[name]) for name in names]
        got, wanted = (
            torch.autograd.grad(
                [side[name] for name in names], [*leaves.values()], weights, materialize_grads=True
            )
            for side in (actual, expected)
        )
        for name, a, b in zip(leaves, got, wanted, strict=True):
            require(a.dtype == b.dtype, f"the gradient of {name} is {a.dtype}")
            assert_close(
                a.to(dtype=gradient_dtype), b.to(dtype=gradient_dtype), f"the gradient of {name}"
            )
    return expected["spikes"]


def uniform(
    *shape: int, high: float = 2.0, device: Device = "cpu", dtype: torch.dtype = torch.float32
) -> Tensor:
    return (torch.rand(shape, dtype=torch.float64) * high).to(device, dtype).requires_grad_()


def around(
    value: float, *shape: int, device: Device = "cpu", dtype: torch.dtype = torch.float32
) -> nn.Parameter:
    """A learnable parameter whose elements lie within a tenth of `value`."""
    return nn.Parameter((value * (1 + 0.1 * torch.rand(shape))).to(device, dtype))


def fatigue_params(
    *shape: int, device: Device = "cpu", dtype: torch.dtype = torch.float32
) -> dict[str, Any]:
    decay = around(0.8, *shape, device=device, dtype=dtype)
    return {"decay": decay, "cost": 0.2, "surrogate": snncore.surrogate.ATan()}
