"""Who runs which single layer, and how close to our results it must come before it is timed."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import peers
import torch
import workloads
from part import OURS, RELU, Row
from torch import Tensor
from workloads import COMPARED, Case

from snncore.testing.oracle import TOLERANCE
from snncore.tools.measuring import Layer, flipped_share, work

BACKENDS = ("triton", "cupy", "numba")
COMPILED = "loop, torch.compile"
_OLD_SPIKINGJELLY = Path(__file__).parents[1] / "build" / "spikingjelly-0.0.0.0.14"
_Make = Callable[[Case, Tensor, Any], Layer]  # It takes the input, and `Setting.library`.


class Limits(NamedTuple):
    flipped: float  # The share of spikes that may differ.
    gradient: float  # The error in the input's gradient, by relative norm.


class Contender(NamedTuple):
    make: _Make
    cases: Sequence[Case]
    limits: tuple[Limits, Limits] | None = None  # For float32 and 16-bit input. None: ours.
    environment: Mapping[str, str] = {}
    needs_gpu: bool = True


_SAME = Limits(0, 1e-5), Limits(0, 1e-2)
# These keep a 16-bit state for 16-bit input, or fuse multiply-adds. Either flips some spikes.
_ROUNDED_APART = Limits(1e-5, 1e-2), Limits(1e-2, 0.2)
_SPIKES_ONLY = Limits(1e-5, math.inf), Limits(1e-2, math.inf)


def _peer(make: Callable[[str, Tensor], Layer]) -> _Make:
    return lambda case, x, _: make(case.neuron, x)


def _ours(backend: str | None) -> _Make:
    return lambda case, x, library: workloads.our_layer(case, backend, x.device, library)


def _only(*neurons: str, unless: Callable[[Case], bool] = lambda case: False) -> list[Case]:
    return [case for case in COMPARED if case.neuron in neurons and not unless(case)]


def _spikingjelly(kernels: str) -> Contender:
    choice = {f"SJ_{name}_CUDA_IMPLEMENTATION": kernels for name in ("LIF", "PLIF")}
    return Contender(_peer(peers.spikingjelly), _only("LIF", "PLIF"), _SAME, choice)


_OUR_OWN = {
    OURS: Contender(_ours(None), workloads.ALL, needs_gpu=False),
    **{name: Contender(_ours(name), workloads.ON_EACH_BACKEND) for name in BACKENDS},
}
PEERS = {
    "SpikingJelly 2 CUDA": _spikingjelly("cuda"),
    "SpikingJelly 2 Triton": _spikingjelly("triton"),
    COMPILED: Contender(
        _peer(peers.compiled_loop),
        _only("LIF", "fatigue"),
        _ROUNDED_APART,
    ),
    "SpikingJelly 2 FlexSN": Contender(
        _peer(peers.spikingjelly_flexsn), _only("fatigue"), _ROUNDED_APART
    ),
    "SpikingJelly 0.0.0.0.14 CuPy": Contender(
        _peer(peers.spikingjelly_cupy),
        _only("LIF", "PLIF", unless=lambda case: case.dtype == "bfloat16"),  # It has no bfloat16.
        _ROUNDED_APART,
        {"PYTHONPATH": str(_OLD_SPIKINGJELLY)},
    ),
    "snnTorch": Contender(_peer(peers.snntorch), _only("LIF"), _SPIKES_ONLY, needs_gpu=False),
    "loop": Contender(
        _peer(peers.eager_loop), _only("LIF", "fatigue"), _ROUNDED_APART, needs_gpu=False
    ),
    "loop, TorchScript": Contender(_peer(peers.scripted_loop), _only("LIF"), _ROUNDED_APART),
}
_RELU = Contender(
    lambda case, *_: workloads.as_called(case, torch.relu),
    [
        case
        for case in workloads.ALL
        if not workloads.formats(case) and case not in workloads.INPUTS
    ],
    needs_gpu=False,
)
CONTENDERS = {RELU: _RELU, **_OUR_OWN, **PEERS}


def _differences(results: Sequence[Tensor], expected: Sequence[Tensor]) -> Limits:
    """Compares the spikes, and every gradient that both have."""
    errors = [
        float((got.float() - wanted.float()).norm() / wanted.float().norm().clamp(min=1e-30))
        for got, wanted in zip(results[1:], expected[1:], strict=False)
    ]
    return Limits(flipped_share(results[0], expected[0]), max(errors, default=0.0))


def _require_agreement(name: str, case: Case, found: Limits) -> None:
    exact = Limits(0, TOLERANCE[getattr(torch, case.dtype)])
    if case.neuron in ("PLIF", "EIF") and name not in PEERS:  # exp promises no identical bits.
        exact = _ROUNDED_APART[0]
    elif "backward" in workloads.formats(case):  # A last bit can tip a rounding.
        exact = exact._replace(gradient=1e-3)
    limits = (CONTENDERS[name].limits or (exact, exact))[case.dtype != "float32"]
    if not (found.flipped <= limits.flipped and found.gradient <= limits.gradient):
        raise AssertionError(f"its results differ: {found}, where the most allowed is {limits}")


def check(name: str, case: Case, layer: Layer, device: torch.device) -> Row:
    """Compares ours with the step function under autograd, and a peer with ours."""
    x, gradient, *_ = tensors = workloads.draw(case, device)
    oracle = workloads.our_layer(case, None if name in PEERS else "reference", device)
    results = work(layer, *tensors)()
    found = _differences(results, work(oracle, *tensors)())
    _require_agreement(name, case, found)
    if workloads.formats(case):  # Then report what the formats change.
        plain = workloads.our_layer(case._replace(variant=""), None, device)
        wide = None if gradient is None else gradient.to(x.dtype)
        found = _differences(results, work(plain, x, wide)())
    return {"flipped_share": found.flipped, "gradient_error": found.gradient}
