"""A training step of each layer with delays or noise, and the same step in other code."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import snncore
from snncore.testing.delays import taps_by_equation

_FIRE = snncore.surrogate.ATan()
_WIDTH = 2.0
Work = Callable[[], Sequence[Tensor]]  # Gives the output, and then all gradients.


class Case(NamedTuple):
    kind: Literal["Recurrent", "LIF, Delay", "DelayLinear", "Noisy LIF"]
    shape: tuple[int, ...]
    taps: int = 25
    autocast: bool = False

    def __str__(self) -> str:
        taps = "" if self.kind == "Noisy LIF" else f", {self.taps} taps"
        return f"{self.kind} {self.shape}{taps}{', bfloat16' * self.autocast}"


def _cell(x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    h = 0.9 * v + x
    spikes = _FIRE(h - 1)
    return spikes, h * (1 - spikes.detach())


def _noisy_cell(x: Tensor, v: Tensor, *, sigma: float = 0.1) -> tuple[Tensor, Tensor]:
    return _cell(x + sigma * torch.randn_like(x), v)


def build(case: Case, device: torch.device) -> tuple[Any, Tensor]:
    """Our model and its input, which are the same at each call."""
    torch.manual_seed(0)
    size, x = case.shape[-1], torch.randn(case.shape, device=device) / 2
    model: nn.Module = snncore.Neuron(_noisy_cell)
    if case.kind == "DelayLinear":
        model = snncore.DelayLinear(size, size, case.taps - 1, width=_WIDTH, bias=False)
        x = (torch.rand_like(x) < 0.05).float()
    elif case.kind == "LIF, Delay":
        model = nn.Sequential(
            snncore.Neuron(_cell), snncore.Delay(size, case.taps - 1, width=_WIDTH)
        )
    elif case.kind == "Recurrent":
        delay = snncore.Delay(size, case.taps - 1, width=_WIDTH)
        model = snncore.Recurrent(snncore.Neuron(_cell), size, delay=delay)
        nn.init.normal_(model.weight, std=0.5 / math.sqrt(size))
    return model.to(device), x


def training(case: Case, run: Callable[[Tensor], Tensor], x: Tensor, model: nn.Module) -> Work:
    dtype = torch.bfloat16 if case.autocast else x.dtype
    incoming = torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(x.device, dtype)

    def work() -> Sequence[Tensor]:
        leaf = x.detach().requires_grad_()
        with torch.autocast(x.device.type, torch.bfloat16, case.autocast, cache_enabled=False):
            output = run(leaf)
        return output.detach(), *torch.autograd.grad(output, [leaf, *model.parameters()], incoming)

    return work


def without(case: Case, model: Any) -> Any:
    """The same layer with no delays or noise."""
    if case.kind == "Recurrent":
        model.delay = None
        return model
    if case.kind == "DelayLinear":
        return nn.Linear(model.in_features, model.out_features, False, model.weight.device)
    return snncore.Neuron(_cell)


def _taps(delay: Any) -> Tensor:
    return taps_by_equation(delay.delay, delay.max_delay, _WIDTH)


def _window(x: Tensor, v: Tensor, past: Tensor, taps: Tensor) -> tuple[Tensor, ...]:
    spikes, v = _cell(x, v)
    past = torch.cat([spikes[None], past[:-1]])
    return spikes, v, past, (past * taps[:, None]).sum(0)


def loop(layer: Any, compiled: bool) -> Callable[[Tensor], Tensor]:
    window: Any = torch.compile(_window, dynamic=False) if compiled else _window

    def run(x: Tensor) -> Tensor:
        taps, outputs = _taps(layer.delay), []
        v = sent = torch.zeros_like(x[0])
        past = x.new_zeros(len(taps), *v.shape)
        for x_t in x.unbind():
            spikes, v, past, sent = window(x_t + sent @ layer.weight.T, v, past, taps)
            outputs.append(spikes)
        return torch.stack(outputs)

    return run


def _over_time(convolve: Callable[[Tensor], Tensor], x: Tensor, taps: int) -> Tensor:
    return convolve(functional.pad(x.permute(1, 2, 0), (taps - 1, 0))).permute(2, 0, 1).contiguous()


def depthwise(model: Any) -> Callable[[Tensor], Tensor]:
    def convolve(x: Tensor) -> Tensor:
        return functional.conv1d(x, _taps(model[1]).flip(0).T[:, None], groups=x.shape[1])

    return lambda x: _over_time(convolve, model[0](x), model[1].max_delay + 1)


def dcls(layer: Any) -> tuple[Callable[[Tensor], Tensor], nn.Module]:
    """Its Gaussian version, which is the published one, and the one that a CUDA graph can hold.

    The layer gets whole delays with no width, for which the two agree.
    """
    from DCLS.construct.modules import Dcls1d

    taps = layer.max_delay + 1
    sizes = (layer.in_features, layer.out_features)
    peer = Dcls1d(*sizes, kernel_count=1, dilated_kernel_size=taps, bias=False, version="gauss")
    peer = peer.to(layer.weight.device)
    with torch.no_grad():
        layer.width = 0
        layer.delay.round_()
        peer.weight.copy_(layer.weight[..., None])
        # Its positions run from the middle toward the present.
        peer.P.copy_(layer.max_delay - layer.delay[..., None] - taps // 2)
        peer.SIG.fill_(layer.width)
    learned = nn.ParameterList([peer.weight, peer.P])
    peer.SIG.requires_grad_(False)
    peer(layer.weight.new_zeros(1, layer.in_features, taps))  # Its first call copies from the host.
    return lambda x: _over_time(peer, x, taps), learned


def check(case: Case, found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Compares a peer's output with ours. A flipped spike spreads, so only early steps count."""
    ours, theirs = (each[0][: 2 * case.taps].float() for each in (expected, found))
    if not (ours - theirs).norm() <= 0.02 * ours.norm():
        raise RuntimeError(f"the peer's output differs from ours by {(ours - theirs).norm():.3g}")
