"""One step of SGD on whole networks: compiled, optimized, with a monitor, and eager."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import clocks
import models
import peers
import torch
import training
from part import OURS, Figures, Job, Part, Ratio, Row, Setting, Step, Subject
from torch import Tensor, nn


class Network(NamedTuple):
    shape: tuple[int, ...]  # Of the input.
    classes: int
    gib: float  # About what it reserves under `compile`.
    speed_up: float  # The target, over the faster peer.


NETWORKS = {
    "SEW-ResNet-18": Network((4, 128, 3, 224, 224), 1000, 6.1, 1.5),
    "CIFAR Spikformer": Network((4, 128, 3, 32, 32), 10, 2.5, 1.4),
    "Spikformer": Network((4, 32, 3, 224, 224), 1000, 4.6, 1.6),
    "DVSGestureNet": Network((16, 16, 2, 128, 128), 11, 3.7, 1.4),
    "MS-ResNet-18": Network((4, 64, 3, 224, 224), 1000, 4.2, 1.3),
    "MS transformer": Network((4, 32, 3, 224, 224), 1000, 4.6, 1.3),
}
_NATIVE: dict[str, Callable[[], nn.Module]] = {
    "SEW-ResNet-18": models.sew_resnet18,
    "Spikformer": models.Spikformer,
}
# For `optimize`: the speed-up over the eager peers and the compiled one, and its share of memory.
_OPTIMIZE_TARGETS = {"SEW-ResNet-18": (1.4, 1.2, 1 / 3), "Spikformer": (1.7, 1.0, 0.4)}


class Setup(NamedTuple):
    neurons: str  # "converted", "native", "loop", or SpikingJelly's "triton" or "cuda".
    compiler: str = ""  # Our "compile" or "optimize", or "torch".
    memory: float = 1  # About what it needs, in times of `Network.gib`.
    monitor: str = ""  # Its rates are "read", or go into the "loss".
    tunes_cudnn: bool = True

    @property
    def is_peer(self) -> bool:
        return self.neurons not in ("converted", "native")


_COMPILED = Setup("converted", "compile")
_COMPILED_PEERS = {
    "SpikingJelly Triton": Setup("triton", "torch", 2.2),
    "loop": Setup("loop", "torch", 2.2),
}
_EAGER_PEERS = {
    "SpikingJelly Triton": Setup("triton", "", 3),
    "SpikingJelly CUDA": Setup("cuda", "", 3),
}
_OPTIMIZE, _CONVERTED, _TRITON = "optimize", "convert and optimize", "SpikingJelly Triton, compiled"
_MONITORED = {
    "rates read": _COMPILED._replace(monitor="read"),
    "rates in the loss": _COMPILED._replace(monitor="loss"),
}


def _model(network: str, setup: Setup, library: Any) -> nn.Module:
    if setup.neurons == "native":
        with mock.patch.object(models, "snncore", library):
            return _NATIVE[network]()
    model = peers.spikingjelly_network(network)
    change = {"converted": library.convert, "loop": peers.as_plain_loops}
    changed: nn.Module = change.get(setup.neurons, peers.on_its_fast_path)(model)
    return changed


class _Training(training.Training):
    """Runs under bfloat16 autocast."""

    def __init__(self, network: str, setup: Setup, setting: Setting) -> None:
        self.setup = setup
        torch.manual_seed(0)
        model = _model(network, setup, setting.library).to(setting.device)
        images = torch.randn(setting.shape(NETWORKS[network].shape), device=setting.device)
        classes, batch = NETWORKS[network].classes, images.shape[1]
        labels = torch.randint(classes, (batch,), device=setting.device)
        if setup.is_peer or not setup.compiler:  # Our compiler chooses the layout itself.
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            images = images.movedim(2, -1).contiguous().movedim(-1, 2)
        super().__init__(model, images, labels, setting, is_narrow=True, rate=0.01)

    def compile(self) -> None:
        if self.setup.compiler == "torch":
            self.forward = torch.compile(self.model, mode="reduce-overhead")
        elif self.setup.compiler == "compile":
            self.library.compile(self.model, stateless=True)
        elif self.setup.compiler == "optimize":
            with self.autocast():
                self.library.optimize(self.model, self.x)

    def reset(self) -> None:
        if self.setup.compiler and self.setup.neurons != "native":
            peers.reset_spikingjelly(self.model)  # A peer's Dropout keeps its mask too.

    def step(self) -> Tensor:
        """A monitored step has a new monitor, and takes every rate as a tensor."""
        if not self.setup.monitor:
            return self.train(self.forward)
        with self.library.monitor(self.model) as monitor:

            def penalty() -> Tensor:
                return torch.stack([*monitor.rates.values()]).square().mean()

            loss = self.train(self.forward, penalty if self.setup.monitor == "loss" else None)
        if self.setup.monitor == "read":
            penalty()
        return loss

    def inspect(self, step: Step) -> Row:
        """`peak_gib` misses what a CUDA graph holds for itself, and `reserved_gib` counts that."""
        row = {"host_us": clocks.host_us(step, self.device)}
        row["parameters"] = sum(parameter.numel() for parameter in self.model.parameters())
        if self.device.type == "cuda":
            row["reserved_gib"] = torch.cuda.memory_reserved() / 2**30
            self.model.zero_grad()
            held = torch.cuda.memory_allocated() / 2**30
            row["peak_gib"] = held + clocks.peak_mib(step, self.device) / 2**10
        return row | super().inspect(step)


def _build(network: str, setup: Setup, setting: Setting) -> Subject:
    return training.subject(
        functools.partial(_Training, network, setup, setting),
        setting,
        is_peer=setup.is_peer,
        compiler=setup.compiler,
        tunes_cudnn=setup.tunes_cudnn,
    )


def _jobs(networks: Iterable[str], setups: dict[str, Setup]) -> Iterator[Job]:
    for network, (name, setup) in itertools.product(networks, setups.items()):
        is_jelly = setup.neurons in ("triton", "cuda")
        # SpikingJelly's own models need torchvision, and torch's compiler takes minutes on a CPU.
        is_shipped = setup.neurons != "native" and not network.startswith("MS")
        yield Job(
            network,
            name,
            functools.partial(_build, network, setup),
            process=f"{network}, {name}",
            environment={"SJ_LIF_CUDA_IMPLEMENTATION": setup.neurons} if is_jelly else {},
            gib=1 + NETWORKS[network].gib * setup.memory,
            is_peer=setup.is_peer,
            needs_gpu=is_shipped or setup.compiler == "torch",
            has_baseline=not setup.is_peer,
        )


def _part(jobs: Iterable[Job], ratios: Callable[[Figures], Iterable[Ratio]]) -> Part:
    return Part(
        [*jobs],
        ratios,
        smoke_cases=["SEW-ResNet-18", "MS-ResNet-18"],
        packages=["triton", "spikingjelly"],
        batch_seconds=0.16,
        baseline_shares_process=False,
    )


def _compiled_ratios(figures: Figures) -> Iterator[Ratio]:
    for name, network in NETWORKS.items():
        get = functools.partial(figures.get, name)
        speed_up = figures.least(name, _COMPILED_PEERS) / get()
        yield Ratio(name, "speed-up", speed_up, at_least=network.speed_up)
        yield Ratio(name, "over its GPU time", get() / get(OURS, "gpu_us"), at_most=1.1)
        smaller = figures.least(name, _COMPILED_PEERS, "reserved_gib")
        yield Ratio(name, "the smaller peer's reserved GiB", smaller)
        yield Ratio(name, "seconds to start", get(OURS, "start_s"), at_most=40)
        yield Ratio(name, "BatchNorms left unfused", get(OURS, "unfused_norms"), at_most=0)


def _optimized_ratios(figures: Figures) -> Iterator[Ratio]:
    def over(network: str, first: str, second: str, field: str = "us") -> float:
        return figures.get(network, first, field) / figures.get(network, second, field)

    for name in NETWORKS:
        memory = over(name, "convert and compile", _CONVERTED, "reserved_gib")
        yield Ratio(name, "compile's memory over optimize's", memory, at_most=1.15)
    for name, (over_eager, over_compiled, share) in _OPTIMIZE_TARGETS.items():
        speed_up = figures.least(name, _EAGER_PEERS) / figures.get(name, _OPTIMIZE)
        yield Ratio(name, "speed-up over eager", speed_up, at_least=over_eager)
        yield Ratio(name, "speed-up over compiled", over(name, _TRITON, _OPTIMIZE), over_compiled)
        memory = figures.get(name, _OPTIMIZE, "reserved_gib")
        memory /= figures.least(name, _EAGER_PEERS, "reserved_gib")
        yield Ratio(name, "share of eager's memory", memory, at_most=share)
        size = over(name, _OPTIMIZE, _CONVERTED, "parameters")
        yield Ratio(name, "parameters over SpikingJelly's", size, 1, 1)
    for what, field in {"time": "us", "memory": "reserved_gib"}.items():
        cost = over("SEW-ResNet-18", _CONVERTED, _OPTIMIZE, field)
        yield Ratio("SEW-ResNet-18", f"converted, {what} over native", cost, at_most=1.1)


def _monitored_ratios(figures: Figures) -> Iterator[Ratio]:
    for network in figures.rows:
        limit = 1.1 if network == "CIFAR Spikformer" else math.inf
        for name in _MONITORED:
            cost = figures.get(network, name) / figures.get(network)
            yield Ratio(network, f"{name}, over none", cost, at_most=limit)


def _eager_ratios(figures: Figures) -> Iterator[Ratio]:
    for network in _NATIVE:
        speed_up = figures.least(network, _EAGER_PEERS) / figures.get(network)
        yield Ratio(network, "speed-up", speed_up)


COMPILED = _part(_jobs(NETWORKS, {OURS: _COMPILED, **_COMPILED_PEERS}), _compiled_ratios)
OPTIMIZED = _part(
    [
        *_jobs(_NATIVE, {_OPTIMIZE: Setup("native", "optimize", 1.3)}),
        *_jobs(NETWORKS, {_CONVERTED: Setup("converted", "optimize", 1.5)}),
        *_jobs(NETWORKS, {"convert and compile": _COMPILED}),
        *_jobs(_NATIVE, {**_EAGER_PEERS, _TRITON: _COMPILED_PEERS["SpikingJelly Triton"]}),
    ],
    _optimized_ratios,
)
MONITORED = _part(
    _jobs(["CIFAR Spikformer", "SEW-ResNet-18", "MS-ResNet-18"], {OURS: _COMPILED, **_MONITORED}),
    _monitored_ratios,
)
_EAGER = {OURS: Setup("native", "", 2), **_EAGER_PEERS}
EAGER = _part(
    _jobs(_NATIVE, {name: setup._replace(tunes_cudnn=False) for name, setup in _EAGER.items()}),
    _eager_ratios,
)
