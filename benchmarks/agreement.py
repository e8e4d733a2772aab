"""Checks a compiled network's step against the plain network's, at the size and dtype being timed.

Rounding flips a few spikes, and a deep or recurrent network spreads each flip. So the allowed error
follows from how far the plain network's own results move when its weights are rounded differently.
"""

import copy
from typing import Any

import torch
from part import Row
from torch import Tensor
from training import Training

_ALWAYS_ALLOWED = 0.01
_Results = dict[str, list[Tensor]]


def _results(training: Training, state: dict[str, Tensor]) -> _Results:
    """Takes one step from that state. The gradients' sizes hold even where flips spread far."""
    outputs = []

    def forward(x: Tensor) -> Any:
        outputs.append((output := training.forward(x)).detach().clone())
        return output

    training.model.load_state_dict(state)
    training.train(forward)
    parameters, buffers = training.model.parameters(), training.model.named_buffers()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad.clone() for p in parameters]
    return {
        "output": outputs,
        "gradient": gradients,
        "gradient_size": [gradient.norm() for gradient in gradients],
        "statistics": [buffer.clone() for name, buffer in buffers if "running_" in name],
    }


def _errors(found: _Results, expected: _Results) -> dict[str, float]:
    """Gives the root mean square of each kind's relative errors. A NaN counts as infinite."""

    def error(ours: Tensor, theirs: Tensor) -> Tensor:
        assert ours.shape == theirs.shape, f"a result has shape {ours.shape}, not {theirs.shape}"
        return ours.double().dist(theirs.double()).div(theirs.double().norm().clamp(min=1e-30))

    kinds = (kind for kind in expected if expected[kind])
    errors = {kind: torch.stack([*map(error, found[kind], expected[kind])]) for kind in kinds}
    return {k: float(e.square().mean().sqrt().nan_to_num(torch.inf)) for k, e in errors.items()}


def check(compiled: Training, plain: Training, rounding: float, gain: float = 1) -> Row:
    """The two agree if `error_over_allowed` is at most 1. Both lose their weights.

    `rounding` is the relative error of the network's products. `gain` scales each matrix and
    filter, for a network whose last layers would be silent.
    """
    state = copy.deepcopy(compiled.model.state_dict())
    names = [name for name, _ in compiled.model.named_parameters()]
    state |= {name: gain * state[name] for name in names if state[name].dim() > 1}
    found, expected = _results(compiled, state), _results(plain, state)
    errors = _errors(found, expected)
    spread = dict.fromkeys(errors, 0.0)
    if max(errors.values()) > _ALWAYS_ALLOWED:
        state |= {n: state[n] * (1 + rounding * torch.randn_like(state[n])) for n in names}
        spread = _errors(_results(plain, state), expected)
    worst = max(errors[kind] / (_ALWAYS_ALLOWED + 2 * min(spread[kind], 1)) for kind in errors)
    return {f"{kind}_error": errors[kind] for kind in errors} | {"error_over_allowed": worst}
