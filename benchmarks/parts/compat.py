"""Other libraries' neurons on our kernels, beside our own layers and their own Python loops."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import clocks
import torch
from part import OURS, Figures, Job, Part, Ratio, Row, Setting, Step, Subject
from torch import Tensor
from workloads import shape_name

import snncore
from snncore.compat.spikingjelly import neuron, surrogate
from snncore.tools import measuring

NATIVE, LOOP = "native", "Python loop"
LARGE, SMALL = (16, 1 << 22), (4, 1 << 12)
REPLAYED, CALLED = "RLeaky.scan, replayed", "RLeaky.scan"
_RECURRENT_SHAPES = [(100, 128, 128), (250, 32, 256), (250, 128, 512)]


class Case(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.kind}, {shape_name(self.shape)} {self.dtype}"


class Fatiguing(neuron.MultiStepLIFNode):
    """A subclass with its own charge rule, and a second state."""

    def __init__(self) -> None:
        super().__init__(detach_reset=True)
        self.register_memory("f", 0.0)

    def neuronal_charge(self, x: Tensor) -> None:
        self.v = self.v + (x - self.v - self.f) / self.tau

    def neuronal_reset(self, spike: Tensor) -> None:
        super().neuronal_reset(spike)
        self.f: Any = 0.9 * self.f + 0.2 * spike


class Window(torch.autograd.Function):
    """A rectangular surrogate, as papers write it."""

    @staticmethod
    def forward(ctx: Any, u: Tensor) -> Tensor:
        ctx.save_for_backward(u)
        return u.ge(0).float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient.clone() * (ctx.saved_tensors[0].abs() < 0.5).float()


def _autocast(x: Tensor) -> torch.autocast:
    return torch.autocast(x.device.type, x.dtype, x.dtype != torch.float32, cache_enabled=False)


def _from_rest(layer: Any, is_looped: bool = False) -> measuring.Layer:
    def run(x: Tensor) -> Any:
        layer.reset()
        with _autocast(x):
            if is_looped:
                return torch.stack([layer.single_step_forward(now) for now in x.unbind()])
            return layer(x)

    return run


def _node(name: str, device: torch.device) -> measuring.Layer:
    if name == NATIVE:
        return _from_rest(snncore.LIF(detach_reset=True, stateful=True))
    return _from_rest(neuron.MultiStepLIFNode(tau=2.0, detach_reset=True, backend="cupy"))


def _function(name: str, device: torch.device) -> measuring.Layer:
    fire: Any = surrogate.Rect() if name == NATIVE else Window.apply
    return _from_rest(neuron.MultiStepLIFNode(surrogate_function=fire))


def _leaky(name: str, device: torch.device, scans: bool = False) -> measuring.Layer:
    import snntorch

    leaky = snntorch.Leaky(0.5).to(device)
    node: Any = leaky if name == LOOP else snncore.convert(leaky)

    def stepped(x: Tensor) -> Tensor:
        node.reset_mem()
        return torch.stack([node(now)[0] for now in x.unbind()])

    return (lambda x: node.scan(x).spikes) if scans and name == OURS else stepped


# Each kind of layer has a contender beside ours, whose results ours must match.
_KINDS: dict[str, tuple[Callable[[str, torch.device], measuring.Layer], str]] = {
    "MultiStepLIFNode": (_node, NATIVE),
    "Subclass": (lambda name, _: _from_rest(Fatiguing(), is_looped=name == LOOP), LOOP),
    "Function": (_function, NATIVE),
    "Leaky": (_leaky, LOOP),
    "Leaky.scan": (functools.partial(_leaky, scans=True), LOOP),
}
_RECURRENT_CASES = [
    Case(kind, shape, dtype)
    for kind in (REPLAYED, CALLED)
    for dtype in ("float32", "bfloat16")
    for shape in _RECURRENT_SHAPES
]
CASES = [
    *(
        Case("MultiStepLIFNode", shape, dtype)
        for shape in (LARGE, (4, 1 << 24), SMALL)
        for dtype in ("float32", "float16")
    ),
    Case("Subclass", LARGE),
    *(Case("Function", LARGE, dtype) for dtype in ("float32", "bfloat16")),
    *itertools.starmap(Case, itertools.product(("Leaky", "Leaky.scan"), (LARGE, SMALL))),
]


def _build(case: Case, name: str, setting: Setting) -> Subject:
    (make, other), device = _KINDS[case.kind], setting.device
    shape, dtype = setting.shape(case.shape), getattr(torch, case.dtype)

    def step_of(layer: measuring.Layer) -> Step:
        return measuring.work(layer, *measuring.draw(shape, dtype, device))

    def check(step: Step) -> Row:
        (spikes, gradient), expected = step(), step_of(make(other, device))()
        assert measuring.flipped_share(spikes, expected[0]) < 1e-6, "the spikes differ"
        error = (gradient - expected[1]).float().norm() / expected[1].float().norm()
        assert error < 1e-2, f"the gradient is off by {error:.2g} of its norm"
        return {}

    def inspect(step: Step) -> Row:
        step()
        return clocks.profiled(step, device)

    floor = measuring.floor_bytes(torch.empty(shape, dtype=dtype, device="meta"), is_training=True)
    return Subject(
        lambda: step_of(make(name, device)),  # A kept layer would hold its last call's graph.
        check if name == OURS else None,
        inspect=inspect if case.shape == SMALL else None,
        figures={"floor_bytes": floor},
    )


def _recurrent(case: Case, name: str, setting: Setting) -> Subject:
    """A converted `RLeaky`'s `scan`, or `Recurrent` with a LIF cell, with all gradients."""
    import snntorch

    shape, dtype = setting.shape(case.shape), getattr(torch, case.dtype)
    layer: Any = snncore.convert(snntorch.RLeaky(0.9, linear_features=shape[2]))
    if name == NATIVE:
        cell = snncore.LIF(10.0, decay_input=False, v_reset=None, detach_reset=True)
        cell.surrogate = snncore.surrogate.ATan()
        layer = snncore.Recurrent(cell, shape[2])
    x = (0.3 * torch.rand(shape, device=setting.device)).to(dtype).requires_grad_()
    gradient = torch.randn_like(x)
    path = snncore.explain(layer.to(setting.device), x).path
    assert setting.is_smoke or path == "persistent", f"it takes the {path} path"

    def step() -> Any:
        with _autocast(x):
            spikes = layer.scan(x).spikes
        gradients = torch.autograd.grad(spikes, [x, *layer.parameters()], gradient)
        for state in layer.buffers():  # An earlier call's graph would spoil a recording.
            state.detach_()
        return gradients

    timed = clocks.captured(step)[0] if case.kind == REPLAYED else step
    return Subject(lambda: timed)


def _jobs() -> Iterator[Job]:
    for case in CASES:
        for name in (OURS, _KINDS[case.kind][1]):
            yield Job(str(case), name, functools.partial(_build, case, name), gib=6)
    for case, name in itertools.product(_RECURRENT_CASES, (OURS, NATIVE)):
        build = functools.partial(_recurrent, case, name)
        yield Job(str(case), name, build, "recurrent", needs_gpu=case.kind == REPLAYED)


def _ratios(figures: Figures) -> Iterator[Ratio]:
    limits = {"MultiStepLIFNode": 1.1, "Function": 1.1, REPLAYED: 1.2}
    for case in (*CASES, *_RECURRENT_CASES):
        limit = math.inf if case.shape == SMALL else limits.get(case.kind, math.inf)
        cost = figures.get(case) / figures.get(case, NATIVE)
        yield Ratio(case, "over native", cost, at_most=limit)
        if case.kind == "Subclass":
            yield Ratio(case, "over the floor", figures.over_floor(case), at_most=1.5)


_SMOKE_CASES = [*(Case(kind, LARGE) for kind in _KINDS), Case(CALLED, _RECURRENT_SHAPES[0])]
COMPAT = Part([*_jobs()], _ratios, _SMOKE_CASES, ["triton", "snntorch"], rounds=11)
