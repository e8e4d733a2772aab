"""Times other libraries' neurons on our kernels, on a GPU. It exits with 1 on a missed target."""

import copy
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import snntorch
import torch
from network_parts import host_microseconds
from network_worker import kernel_times
from tables import finish, print_row, versions
from targets import Target
from torch import Tensor
from workloads import shape_name

import snncore
from snncore.compat.spikingjelly import neuron, surrogate
from snncore.tools import measuring

DEVICE = torch.device("cuda", 0)
LARGE, SMALL = (16, 1 << 22), (4, 1 << 12)
_ROUNDS = 5


class Fatiguing(neuron.MultiStepLIFNode):
    """Its own charge rule, and a second state."""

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


def from_rest(layer: Any, call: Callable[[Any, Tensor], Tensor] | None = None) -> measuring.Layer:
    def run(x: Tensor) -> Any:
        layer.reset()
        with torch.autocast("cuda", x.dtype, enabled=x.dtype != torch.float32):
            return call(layer, x) if call else layer(x)

    return run


def in_python(node: neuron.BaseNode, x: Tensor) -> Tensor:
    return torch.stack([node.single_step_forward(current) for current in x.unbind()])


def stepped(node: Any) -> measuring.Layer:
    def run(x: Tensor) -> Tensor:
        node.reset_mem()
        return torch.stack([node(current)[0] for current in x.unbind()])

    return run


def common_calls() -> dict[str, measuring.Layer]:
    node = neuron.MultiStepLIFNode(tau=2.0, detach_reset=True, backend="cupy")
    native = snncore.LIF(detach_reset=True, stateful=True)
    return {"`MultiStepLIFNode`": from_rest(node), "stateful `LIF`": from_rest(native)}


def leaky_calls() -> dict[str, measuring.Layer]:
    leaky = snntorch.Leaky(0.5).to(DEVICE)
    converted: Any = snncore.convert(copy.deepcopy(leaky))
    return {
        "snnTorch": stepped(leaky),
        "`Leaky`, a step a call": stepped(converted),
        "`Leaky`, `scan`": lambda x: converted.scan(x).spikes,
    }


def microseconds(
    layers: Sequence[measuring.Layer], shape: tuple[int, int], dtype: torch.dtype
) -> list[float]:
    """They must agree. They then take turns, since the host's speed drifts."""
    works = [measuring.work(layer, *measuring.draw(shape, dtype, DEVICE)) for layer in layers]
    expected = works[0]()
    for work in works[1:]:
        spikes, gradient = work()
        assert measuring.flipped_share(spikes, expected[0]) < 1e-6, "the spikes differ"
        assert (gradient - expected[1]).float().norm() < 1e-2 * expected[1].float().norm()
    rounds = [[snncore.time_ms(work, DEVICE) for work in works] for _ in range(_ROUNDS)]
    return [1000 * statistics.median(times) for times in zip(*rounds, strict=True)]


def recurrent_microseconds(shape: tuple[int, int, int], dtype: torch.dtype) -> list[float]:
    """A converted `RLeaky`'s `scan` and `Recurrent`, with all gradients: replayed, then called."""
    rleaky: Any = snncore.convert(snntorch.RLeaky(0.9, linear_features=shape[2]))
    cell = snncore.LIF(10.0, decay_input=False, v_reset=None, detach_reset=True)
    cell.surrogate = snncore.surrogate.ATan()
    native = snncore.Recurrent(cell, shape[2])
    x = (0.3 * torch.rand(shape, device=DEVICE)).to(dtype).requires_grad_()
    gradient = torch.randn_like(x)

    def training(layer: Any) -> Callable[[], Any]:
        def work() -> Any:
            with torch.autocast("cuda", dtype, dtype != torch.float32, cache_enabled=False):
                spikes = layer.scan(x).spikes
            gradients = torch.autograd.grad(spikes, [x, *layer.parameters()], gradient)
            for state in layer.buffers():  # An earlier call's graph would spoil a recording.
                state.detach_()
            return gradients

        assert snncore.explain(layer.to(DEVICE), x).path == "persistent"  # type: ignore[union-attr]
        return work

    works = [training(rleaky), training(native)]
    timers = (measuring.replay_ms, snncore.time_ms)
    return [1000 * timer(work, DEVICE) for timer in timers for work in works]


def measure(floor: float) -> Iterator[Target]:
    print_row(["Neuron", "Input", "µs", "Beside", "µs", "Ratio"], header=True)

    def row(name: str, given: str, us: float, other: str, other_us: float) -> float:
        print_row([name, given, f"{us:.0f}", other, f"{other_us:.0f}", f"{us / other_us:.2f}"])
        return us / other_us

    layers = [*common_calls().values()]
    for shape in (LARGE, (4, 1 << 24), SMALL):
        for dtype in (torch.float32, torch.float16):
            given = f"{shape_name(shape)} {str(dtype).removeprefix('torch.')}"
            ours, core = microseconds(layers, shape, dtype)
            ratio = row("`MultiStepLIFNode`", given, ours, "stateful `LIF`", core)
            if shape != SMALL:  # That one shows the host's time alone.
                yield Target(f"the common call on {given}, over a stateful LIF", ratio, 1.1)

    given = f"{shape_name(LARGE)} float32"
    layers = [from_rest(Fatiguing()), from_rest(Fatiguing(), in_python)]
    ours, looped = microseconds(layers, LARGE, torch.float32)
    yield Target("a subclass over the floor", row("A subclass", given, ours, "floor", floor), 1.5)
    row("A subclass", given, ours, "its Python loop", looped)

    firing: Any = (Window.apply, surrogate.Rect())
    layers = [from_rest(neuron.MultiStepLIFNode(surrogate_function=each)) for each in firing]
    for dtype in (torch.float32, torch.bfloat16):
        given = f"{shape_name(LARGE)} {str(dtype).removeprefix('torch.')}"
        ours, built_in = microseconds(layers, LARGE, dtype)
        ratio = row("A Function as the surrogate", given, ours, "`Rect`", built_in)
        yield Target(f"a Function on {given}, over Rect", ratio, 1.1)
        for sizes in ((100, 128, 128), (250, 32, 256), (250, 128, 512)):
            given = f"{list(sizes)} {str(dtype).removeprefix('torch.')}"
            ours, native, called, native_called = recurrent_microseconds(sizes, dtype)
            ratio = row("`RLeaky`, `scan`, replayed", given, ours, "`Recurrent`", native)
            row("`RLeaky`, `scan`, called", given, called, "`Recurrent`", native_called)
            yield Target(f"RLeaky on {given}, over Recurrent", ratio, 1.2)

    layers = [*leaky_calls().values()]
    for shape in (LARGE, SMALL):
        real, by_steps, scanned = microseconds(layers, shape, torch.float32)
        given = f"{shape_name(shape)} float32"
        row("`Leaky`, a step a call", given, by_steps, "snnTorch", real)
        row("`Leaky`, `scan`", given, scanned, "snnTorch", real)


def print_gpu_times() -> None:
    """For the rows that the host bounds. It comes last, since the profiler slows what follows."""
    print_row(["Neuron", f"GPU busy on {shape_name(SMALL)}, µs"], header=True)
    for name, layer in (common_calls() | leaky_calls()).items():
        (work := measuring.work(layer, *measuring.draw(SMALL, torch.float32, DEVICE)))()
        print_row([name, f"{1000 * sum(kernel_times(work).values()):.0f}"])


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and torch sees none")
    speed = measuring.copy_bytes_per_ms(DEVICE) / 1000
    libraries = versions("torch", "triton", "snntorch")
    print(f"{torch.cuda.get_device_name()}; {libraries}; copy {speed / 1e6:.2f} TB/s\n")
    floor = measuring.floor_bytes(torch.empty(LARGE, device="meta"), is_training=True) / speed
    targets = list(measure(floor))
    print(f"\nA tiny ReLU and its backward take the host {host_microseconds():.0f} µs.\n")
    print_gpu_times()
    finish([f"{t.what}: {t.measured:.2f}" for t in targets if not t.is_met])


if __name__ == "__main__":
    main()
