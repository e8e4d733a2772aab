"""The same neurons as other libraries run them, each on its fastest path."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snncore.tools.measuring import Layer


def spikingjelly(neuron: str, x: Tensor) -> Layer:
    """Version 2.0.0. Its modules would fall back to a loop on 16-bit input."""
    from spikingjelly.activation_based import functional, surrogate

    v, atan = torch.zeros_like(x[0], dtype=torch.float32), surrogate.ATan()

    class Plif(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.w = nn.Parameter(torch.zeros((), device=x.device))

        def forward(self, x: Tensor) -> Any:
            return functional.plif_multi_step(x, v, self.w, surrogate_function=atan)[0]

    if neuron == "PLIF":
        return Plif()
    return lambda x: functional.lif_multi_step(x, v, tau=2.0, surrogate_function=atan)[0]


def spikingjelly_flexsn(neuron: str, x: Tensor) -> Layer:
    from spikingjelly.activation_based import surrogate
    from spikingjelly.activation_based.neuron import FlexSN

    def core(x: Tensor, v: Tensor, f: Tensor) -> tuple[Tensor, ...]:
        return _fatigue(x, v, f, lambda u: surrogate.atan.apply(u, 2.0))

    node, zero = FlexSN(core, num_states=2), torch.zeros_like(x[0])

    def run(x: Tensor) -> Any:
        (spikes,), _ = node.multi_step_functional_forward((x,), (zero, zero), static_inputs=())
        if x.is_cuda and node._triton_handle is None:
            raise RuntimeError("FlexSN fell back from its Triton kernels")
        return spikes

    return run


def spikingjelly_cupy(neuron: str, x: Tensor) -> Layer:
    """Version 0.0.0.0.14. It stays in training mode, since eval mode leaves CuPy for a loop."""
    vars(np).setdefault("int", int)
    from spikingjelly.activation_based import neuron as nodes
    from spikingjelly.activation_based import surrogate

    node_type = nodes.ParametricLIFNode if neuron == "PLIF" else nodes.LIFNode
    node = node_type(surrogate_function=surrogate.ATan(), step_mode="m", backend="cupy")
    node.register_forward_hook(lambda *_: node.reset())
    layer: Layer = node.to(x.device)
    return layer


def snntorch(neuron: str, x: Tensor) -> Layer:
    """It fires on `>` and detaches its reset, so only its spikes are comparable."""
    from snntorch import Leaky

    # It adds all of its input where LIF adds half, so twice the threshold gives the same spikes.
    leaky = Leaky(beta=0.5, threshold=2.0, reset_mechanism="zero").to(x.device)

    def run(x: Tensor) -> Tensor:
        membrane, spikes = torch.zeros_like(x[0]), []
        for current in x.unbind():  # Indexing x[t] would make its backward several times slower.
            spike, membrane = leaky(current, membrane)
            spikes.append(spike)
        return torch.stack(spikes)

    return run


class Fire(torch.autograd.Function):
    """A step, with the gradient of an arctangent."""

    @staticmethod
    def forward(ctx: Any, u: Tensor) -> Tensor:
        ctx.save_for_backward(u)
        return (u >= 0).to(u.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        u: Tensor = ctx.saved_tensors[0]
        return gradient / (1 + (math.pi * u).square())


def _fatigue(x: Tensor, v: Tensor, f: Tensor, fire: Callable[..., Tensor]) -> tuple[Tensor, ...]:
    h = 0.5 * v + x
    s = fire(h - (1.0 + f))
    return s, h * (1.0 - s.detach()), 0.9 * f + 0.2 * s


def _fatigue_loop(x: Tensor) -> Tensor:
    v, f, spikes = torch.zeros_like(x[0]), torch.zeros_like(x[0]), []
    for current in x.unbind():
        s, v, f = _fatigue(current, v, f, Fire.apply)
        spikes.append(s)
    return torch.stack(spikes)


def _lif_loop(x: Tensor) -> Tensor:
    v, spikes = torch.zeros_like(x[0]), []
    for current in x.unbind():
        h = v + (current - v) * 0.5
        s = Fire.apply(h - 1.0)
        v = h * (1.0 - s)
        spikes.append(s)
    return torch.stack(spikes)


def eager_loop(neuron: str, x: Tensor) -> Layer:
    return _fatigue_loop if neuron == "fatigue" else _lif_loop


def compiled_loop(neuron: str, x: Tensor) -> Layer:
    return torch.compile(eager_loop(neuron, x), fullgraph=True, dynamic=False)


def scripted_loop(neuron: str, x: Tensor) -> Layer:
    # A new function each time, since TorchScript specialises one to its first shapes.
    def loop(x: Tensor) -> Tensor:
        v, spikes = torch.zeros_like(x[0]), []
        for current in x.unbind():
            h = v + (current - v) * 0.5
            s = (h >= 1.0).to(h.dtype)
            if (
                h.requires_grad
            ):  # It cannot script a Function, so the slope comes from its integral.
                smooth = torch.atan(math.pi * (h - 1.0)) / math.pi
                s = s + (smooth - smooth.detach())
            v = h * (1.0 - s)
            spikes.append(s)
        return torch.stack(spikes)

    scripted: Layer = torch.jit.script(loop)
    return scripted


class _FastLif(nn.Module):
    """A SpikingJelly 2.0.0 LIFNode with the float32 state that its kernels need."""

    def __init__(self, node: Any) -> None:
        from spikingjelly.activation_based import functional

        super().__init__()
        self.run, self.surrogate = functional.lif_multi_step, node.surrogate_function
        self.settings = (node.tau, node.decay_input, node.v_threshold, node.v_reset)
        self.detach_reset = node.detach_reset

    def forward(self, x: Tensor) -> Any:
        v = torch.zeros_like(x[0], dtype=torch.float32)
        return self.run(x, v, *self.settings, self.surrogate, self.detach_reset)[0]


def reset_spikingjelly(model: nn.Module) -> None:
    from spikingjelly.activation_based import functional

    functional.reset_net(model)


class _FireSigmoid(Fire):
    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        level = torch.sigmoid(4 * ctx.saved_tensors[0])
        return 4 * gradient * level * (1 - level)


class _LoopLif(nn.Module):
    """A LIFNode's loop with a float32 state, for a compiler to fuse."""

    def __init__(self, node: Any) -> None:
        super().__init__()
        self.decay, self.threshold = 1 / node.tau, node.v_threshold
        surrogate = type(node.surrogate_function).__name__, node.surrogate_function.alpha
        self.fire = {("ATan", 2): Fire, ("Sigmoid", 4): _FireSigmoid}[surrogate]
        assert (node.decay_input, node.detach_reset, node.v_reset) == (True, True, 0)

    def forward(self, x: Tensor) -> Tensor:
        v: Any = 0.0
        spikes = []
        for current in x.unbind():
            h = v + (current.float() - v) * self.decay
            s = self.fire.apply(h - self.threshold)
            v = h * (1.0 - s.detach())
            spikes.append(s.to(x.dtype))
        return torch.stack(spikes)


def on_its_fast_path(model: nn.Module) -> nn.Module:
    return _with_neurons(model, _FastLif)


def with_memopt(model: nn.Module, example: Callable[[nn.Module], object], level: int) -> None:
    """`memopt` on the fast path. From level 2 on, it may split any block into its layers."""
    from spikingjelly.activation_based import base, memopt

    class Lif(_FastLif, base.MemoryModule):  # type: ignore[misc]
        """It keeps its state, so that `memopt` can cut time into chunks."""

        v: Any
        register_memory: Any

        def __init__(self, node: Any) -> None:
            super().__init__(node)
            self.register_memory("v", 0.0)

        def forward(self, x: Tensor) -> Any:
            v = self.v if isinstance(self.v, Tensor) else torch.zeros_like(x[0], dtype=torch.float)
            spikes, self.v, *_ = self.run(x, v, *self.settings, self.surrogate, self.detach_reset)
            return spikes

    def parts(block: nn.Module) -> list[nn.Module]:
        return [] if isinstance(block, Lif) else [*block.children()]

    blocks = ("Bottleneck", "SpikformerBlock", "SpikformerConv2dBNLIF", "MaxPool2d")
    targets = tuple({type(each) for each in model.modules() if type(each).__name__ in blocks})
    memopt.optimize_memory(
        _with_neurons(model, Lif),
        (*targets, Lif),
        example,
        level=level,
        split_fn=parts,
        can_chunk=lambda layer: isinstance(layer, Lif | nn.Conv1d | nn.Conv2d),
    )


def as_plain_loops(model: nn.Module) -> nn.Module:
    return _with_neurons(model, _LoopLif)


def _with_neurons(model: nn.Module, replace: Callable[[Any], nn.Module]) -> nn.Module:
    from spikingjelly.activation_based import neuron

    for path, module in list(model.named_modules()):
        if isinstance(module, neuron.LIFNode):
            model.set_submodule(path, replace(module))
    return model
