"""A recurrent layer's training step, by snncore and by its peers.

The cell is `h = 0.9 v + x + s @ W.T`, with a hard, detached reset and the ATan surrogate.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from peers import Fire
from torch import Tensor, nn

import snncore

Work = Callable[[], Sequence[Tensor]]


class Case(NamedTuple):
    shape: tuple[int, ...]  # T, batch and H.
    dtype: str
    neuron: str = "LIF"

    def __str__(self) -> str:
        return f"{list(self.shape)} {self.dtype}" + f" {self.neuron}" * (self.neuron != "LIF")


class Data(NamedTuple):
    x: Tensor
    weight: Tensor
    gradient: Tensor


def draw(case: Case, device: torch.device) -> Data:
    """About 7% of LIF's outputs are spikes. The weights' grid makes sums exact in any order."""
    torch.manual_seed(0)
    size, dtype = case.shape[2], getattr(torch, case.dtype)
    x = (torch.randn(case.shape, device=device) * 0.5 + 0.05).to(dtype)
    weight = (torch.randn(size, size, device=device) * 0.5 / math.sqrt(size) * 256).round() / 256
    return Data(x * (1 if case.neuron == "LIF" else 10), weight.to(dtype), torch.randn_like(x))


def lif(x: Tensor, v: Tensor, *, fire: Any) -> tuple[Tensor, Tensor]:
    h = 0.9 * v + x
    s = fire(h - 1)
    return s, h * (1 - s.detach())


def our_layer(case: Case, data: Data, backend: str | None = None, library: Any = snncore) -> Any:
    size = data.x.shape[2]
    neuron = library.Neuron(lif, {"fire": library.surrogate.ATan()}, backend=backend)
    if case.neuron != "LIF":
        starts = {"alpha": 0.9, "beta": 0.98, "a": 0.5, "b": 1.0}
        learned: Any = {name: nn.Parameter(torch.full((size,), v)) for name, v in starts.items()}
        neuron = library.AdaptiveLIF(**learned, surrogate=library.surrogate.ATan(), backend=backend)
    layer = library.Recurrent(neuron.to(data.x.device), size)
    layer.weight = nn.Parameter(data.weight)
    return layer


def ours(layer: snncore.Recurrent, data: Data) -> Work:
    """Each kind of work returns the spikes, and then the gradients of the input and the weight."""

    x = data.x.detach().requires_grad_()

    def train() -> Sequence[Tensor]:
        spikes = layer(x)
        leaves = [x, *layer.parameters()]
        return spikes.detach(), *torch.autograd.grad(spikes, leaves, data.gradient)

    return train


def _cell(x: Tensor, current: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    s, v = lif(x.float() + current.float(), v, fire=Fire.apply)
    return s.to(x.dtype), v


def loop(data: Data, *, compiled: bool) -> Work:
    cell = torch.compile(_cell, dynamic=False) if compiled else _cell

    def train() -> Sequence[Tensor]:
        x, weight = (tensor.detach().requires_grad_() for tensor in data[:2])
        steps, v = [torch.zeros_like(x[0])], torch.zeros_like(x[0], dtype=torch.float32)
        for now in x.unbind():
            s, v = cell(now, steps[-1] @ weight.t(), v)
            steps.append(s)
        spikes = torch.stack(steps[1:])
        return spikes.detach(), *torch.autograd.grad(spikes, [x, weight], data.gradient)

    return train


def cudnn(data: Data) -> Callable[[], object]:
    """A ReLU RNN on 16 inputs. cuDNN has no bfloat16, so it runs float16 there, and else TF32."""
    steps, batch, size = data.x.shape
    dtype = torch.float32 if data.x.dtype == torch.float32 else torch.float16
    net = nn.RNN(16, size, nonlinearity="relu", bias=False).to(data.x.device, dtype)
    x, gradient = torch.randn(steps, batch, 16).to(data.x.device, dtype), data.gradient.to(dtype)
    return lambda: torch.autograd.grad(net(x)[0], list(net.parameters()), gradient)


def lax_scan(data: Data) -> Callable[[], object]:
    """JAX, unrolled ten times. Its float32 products are TF32."""
    import jax
    from jax import numpy as jnp

    kind = getattr(jnp, str(data.x.dtype).removeprefix("torch."))
    given = [jnp.asarray(tensor.float().cpu().numpy(), kind) for tensor in data]
    fire = jax.custom_vjp(lambda u: (u >= 0).astype(u.dtype))
    fire.defvjp(lambda u: (fire(u), u), lambda u, g: (g / (1 + (math.pi * u) ** 2),))

    def layer(x: Any, weight: Any) -> Any:
        def step(carried: Any, now: Any) -> Any:
            h = 0.9 * carried[1] + now + carried[0] @ weight.T
            s = fire(h - 1)
            return (s.astype(kind), h * (1 - jax.lax.stop_gradient(s))), s.astype(kind)

        return jax.lax.scan(step, (jnp.zeros_like(x[0]), jnp.zeros(x.shape[1:])), x, unroll=10)[1]

    train = jax.jit(lambda x, weight, gradient: jax.vjp(layer, x, weight)[1](gradient))
    return lambda: jax.block_until_ready(train(*given))


def check(found: Sequence[Tensor], data: Data) -> None:
    """Compares with the eager loop. The compiled one rounds otherwise, so it can flip a spike."""
    expected = loop(data, compiled=False)()
    if count := (found[0] != expected[0]).sum().item():
        raise AssertionError(f"{count} outputs differ from the loop's")
    # In bfloat16 the loop itself sums the weight's gradient in 8 bits.
    limit = 1e-4 if expected[0].dtype == torch.float32 else 0.1
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        if not (error := (ours - theirs).float().norm() / theirs.float().norm()) <= limit:
            raise AssertionError(f"a gradient is off by {error:.2g} of its norm")
