"""Finds the NIR neuron that gives a series of samples, each `[samples, ...]`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

FITTED_STEPS = 6  # Later steps are only checked.
Series = Sequence[Tensor]


class Law(NamedTuple):
    """How a series follows from some inputs. All states start at 0, and each step does:

    i = alpha * i + sum(gains[k] * inputs[k]) + bias
    h = beta * v + i
    v = reset if it spikes else h
    series = h - threshold
    """

    alpha: Tensor
    beta: Tensor
    gains: list[Tensor]
    bias: Tensor
    reset: Tensor
    threshold: Tensor


def law_of(
    series: Series, inputs: Sequence[Series], spikes: Series | None, tolerance: float
) -> Law | None:
    """Returns the law with the fewest states that gives every step, if there is one.

    `tolerance` is for the constants that the model has computed in its own dtype.
    """
    if not all(each.isfinite().all() for each in series):
        return None
    zero = series[0].new_zeros(())
    zeros, ones = [torch.zeros_like(series[0])] * len(series), [zero + 1] * len(series)
    fired = spikes or zeros
    for order in range(min(3, len(series))):
        alpha, beta, gains = _decays(series, inputs, spikes, order)
        driven = [
            sum((g * x[t] for g, x in zip(gains, inputs, strict=True)), zero)
            for t in range(len(series))
        ]
        free = _voltages(alpha, beta, driven, fired, zero)
        missing = [a - b for a, b in zip(series, free, strict=True)]
        responses = [  # To the threshold, the reset and the bias.
            [-one for one in ones],
            _voltages(alpha, beta, zeros, fired, zero + 1),
            _voltages(alpha, beta, ones, fired, zero),
        ]
        for count in (2, 3) if order else (1,):
            found = _regression(missing, responses[:count], 0)
            noise = tolerance * found[0].abs()
            found[1:] = [each.where(each.abs() > noise, 0) for each in found[1:]]
            if _is_sum(missing, found, responses[:count], series, noise):
                threshold, reset, bias = (*found, zero, zero)[:3]
                return Law(alpha, beta, gains, bias, reset, threshold)
    return None


def has_soft_reset(series: Series, inputs: Sequence[Series], spikes: Series) -> bool:
    """Whether a spike only adds a constant to the series, which may be 0."""
    ones = [series[0].new_ones(())] * len(series)
    columns = [ones, *inputs, *(_earlier(x, by) for x in (series, spikes) for by in (1, 2))]
    if len(series) < 3 or not all(each.isfinite().all() for each in series):
        return False
    found = _regression(series, columns, 2)
    return _is_sum(series[2:], found, [x[2:] for x in columns], series, 1e-6)


def _decays(
    series: Series, inputs: Sequence[Series], spikes: Series | None, order: int
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Regresses each step on the `order` steps before it. Returns alpha, beta and the gains."""
    zero = series[0].new_zeros(())
    kept = series if spikes is None else [h * (1 - s) for h, s in zip(series, spikes, strict=True)]
    past = [_earlier(kept, 1), _earlier(kept, 2)][:order]
    if spikes is not None:
        past += [_earlier(series, 1)] * (order == 2)
        past += [_earlier(spikes, 1), _earlier(spikes, 2)][:order]
    found = _regression(series, [*inputs, *past, [zero + 1] * len(series)], order)
    gains, factors = found[: len(inputs)], found[len(inputs) :]
    if order < 2:
        return zero, factors[0] if order else zero, gains
    if spikes is not None:
        return factors[2], factors[0], gains
    # With no reset the two decays can change places. These are their sum and minus their product.
    middle = factors[0] / 2
    spread = _rounded(middle**2 + factors[1]).clamp(min=0).sqrt()
    return _rounded(middle - spread), _rounded(middle + spread), gains


def _earlier(series: Series, steps: int) -> Series:
    return [*series[:steps], *series[:-steps]]  # The first are never read.


def _voltages(alpha: Tensor, beta: Tensor, inputs: Series, spikes: Series, reset: Tensor) -> Series:
    found, i, v = [], torch.zeros_like(reset), torch.zeros_like(reset)
    for x, s in zip(inputs, spikes, strict=True):
        i = alpha * i + x
        found.append(h := beta * v + i)
        v = h * (1 - s) + reset * s
    return found


def _regression(series: Series, columns: Sequence[Series], start: int) -> list[Tensor]:
    """Each column's factor for each element, from the steps that follow `start`."""
    steps = range(start, min(len(series), FITTED_STEPS))
    cells = torch.broadcast_tensors(*(each[t] for each in (series, *columns) for t in steps))
    table = (
        torch.stack(cells).unflatten(0, (-1, len(steps))).flatten(1, 2).movedim((1, 0), (-2, -1))
    )
    solved = torch.linalg.lstsq(table[..., 1:], table[..., :1], rcond=1e-11, driver="gelsd")
    return [*_rounded(solved.solution[..., 0]).unbind(-1)]


def _rounded(x: Tensor) -> Tensor:
    """Makes a short number in the model, such as 0, 1 or 0.5, come out exactly."""
    scale = 10 ** (6 - x.abs().log10().floor())
    short = (x * scale).round() / scale
    return short.where((short - x).abs() < 1e-12 * x.abs(), x).where(x.abs() > 1e-10, 0)


def _is_sum(
    series: Series, factors: Series, columns: Sequence[Series], sizes: Series, noise: Tensor | float
) -> bool:
    limit = noise + 1e-9 * max(float(each.abs().max()) for each in sizes)
    return all(
        ((each - sum(f * x[t] for f, x in zip(factors, columns, strict=True))).abs() <= limit).all()
        for t, each in enumerate(series)
    )
