"""Training and inference of whole networks: compiled, optimized, with a monitor, and eager."""

import copy
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple
from unittest import mock

import catalog
import models
import peers
import torch
import training
from part import COLD, OURS, Figures, Job, Part, Ratio, Row, Setting, Step, Subject
from torch import Tensor, nn

MEAN = "Geometric mean"
_SPIKFORMERS = [name for name in catalog.ALL if "Spikformer" in name]
_MODES = {False: 1.7, True: 1.8}  # The target of the mean, by whether it is of inference.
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
    infers: bool = False

    @property
    def is_peer(self) -> bool:
        return self.neurons not in ("converted", "native")


_COMPILED = Setup("converted", "compile")
_COMPILED_PEERS = {
    "SpikingJelly Triton": Setup("triton", "torch", 2.2),
    "loop": Setup("loop", "torch", 2.2),
}
_CONTENDERS = {OURS: _COMPILED, **_COMPILED_PEERS}
_EAGER_PEERS = {
    "SpikingJelly Triton": Setup("triton", "", 3),
    "SpikingJelly CUDA": Setup("cuda", "", 3),
}
_OPTIMIZE, _CONVERTED, _TRITON = "optimize", "convert and optimize", "SpikingJelly Triton, compiled"
_MONITORED = {
    "rates read": _COMPILED._replace(monitor="read"),
    "rates in the loss": _COMPILED._replace(monitor="loss"),
}


def case_name(network: str, infers: bool) -> str:
    return network + ", inference" * infers


@functools.cache  # Training and inference share it, so that it counts once in the memory.
def _input(shape: tuple[int, ...], device: torch.device, is_channels_last: bool) -> Tensor:
    x = torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(0))
    return x.movedim(2, -1).contiguous().movedim(-1, 2) if is_channels_last and x.dim() == 5 else x


def calibrate(model: nn.Module, x: Tensor) -> None:
    """Sets the running statistics to those of `x`. Under the initial ones, few neurons fire."""
    looped = peers.as_plain_loops(copy.deepcopy(model))
    for module in looped.modules():
        if hasattr(module, "momentum"):
            module.momentum = 1.0  # type: ignore[assignment]
    with torch.no_grad():
        looped(x)
    model.load_state_dict(looped.state_dict())


class _Training(training.Training):
    def __init__(self, name: str, setup: Setup, setting: Setting) -> None:
        self.setup, network, device = setup, catalog.ALL[name], setting.device
        is_channels_last = setup.is_peer or not setup.compiler  # Our compiler chooses for itself.
        x = _input(setting.shape(network.shape), device, is_channels_last)
        torch.manual_seed(0)
        with mock.patch.object(models, "snncore", setting.library):
            model = (_NATIVE[name] if setup.neurons == "native" else network.model)().to(device)
        if setup.infers:
            calibrate(model, x[:, :4])
        if is_channels_last:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        model.train(not setup.infers)
        self._looped = (
            [peers.as_plain_loops(copy.deepcopy(model))] if setup.compiler == "torch" else []
        )
        if setup.neurons != "native":
            change = {"converted": setting.library.convert, "loop": peers.as_plain_loops}
            model = change.get(setup.neurons, peers.on_its_fast_path)(model)
        labels = torch.randint(network.classes, x.shape[1:2], device=device)
        super().__init__(model, x, labels, setting, network.dtype, rate=0.01)
        if self._looped:  # This loads cuDNN, which would take long in the GPU's turn.
            with self.autocast(), torch.no_grad():
                self._looped[0](x[:, :2])
            peers.reset_spikingjelly(self._looped[0])

    def rehearse(self) -> None:
        """Uses loops, since SpikingJelly's kernels would compile. Training has tuned for both."""
        looped = self._looped.pop()
        if not self.setup.infers:
            self.train(looped)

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
        if self.setup.infers:
            with self.autocast(), torch.no_grad():
                output: Tensor = self.forward(self.x)
            self.reset()
            return output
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
        """`peak_gib` would miss what a CUDA graph holds for itself. `reserved_gib` counts that."""
        row: Row = {"parameters": sum(parameter.numel() for parameter in self.model.parameters())}
        if self.device.type == "cuda" and not self.setup.compiler:
            row["peak_gib"] = self.peak_gib(step)
        return row | super().inspect(step)


def _build(network: str, setup: Setup, setting: Setting) -> Subject:
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = False  # An earlier job of this process has turned it on.
    return training.subject(
        _Training(network, setup, setting),
        setting,
        is_peer=setup.is_peer,
        compiler=setup.compiler,
        tunes_cudnn=setup.tunes_cudnn,
    )


def _jobs(networks: Iterable[str], setups: dict[str, Setup]) -> Iterator[Job]:
    for network, (name, setup) in itertools.product(networks, setups.items()):
        is_jelly = setup.neurons in ("triton", "cuda")
        # SpikingJelly's own models need torchvision, and torch's compiler takes minutes on a CPU.
        is_shipped = setup.neurons != "native" and catalog.ALL[network].make.__module__ == "catalog"
        yield Job(
            case_name(network, setup.infers),
            name,
            functools.partial(_build, network, setup),
            process=f"{network}, {name}",
            environment={"SJ_LIF_CUDA_IMPLEMENTATION": setup.neurons} if is_jelly else {},
            gib=1 + catalog.ALL[network].gib * setup.memory,
            is_peer=setup.is_peer,
            needs_gpu=is_shipped or setup.compiler == "torch",
            has_baseline=not setup.is_peer,
            runs_in_build=not setup.is_peer,
        )


def _compiled_jobs() -> Iterator[Job]:
    """A contender's training and inference share a process, and with it cuDNN's choices."""
    for network, infers in itertools.product(catalog.ALL, _MODES):
        yield from _jobs([network], {n: s._replace(infers=infers) for n, s in _CONTENDERS.items()})


def _part(jobs: Iterable[Job], ratios: Callable[[Figures], Iterable[Ratio]]) -> Part:
    return Part(
        [*jobs],
        ratios,
        smoke_cases=["SEW-ResNet-18", "MS-ResNet-18", "MS-ResNet-18, inference"],
        packages=["triton", "spikingjelly"],
        rounds=3,
        batch_seconds=0.1,
        baseline_shares_process=False,
        overlaps=True,
        patience=400,
    )


def _speed_up(figures: Figures, case: str, field: str = "us") -> float:
    return figures.least(case, _COMPILED_PEERS, field) / figures.get(case, OURS, field)


def _start_ratios(figures: Figures) -> Iterator[Ratio]:
    for name in catalog.NETWORKS:
        for cache, field, limit in (("cold", COLD + "start_s", 60), ("warm", "start_s", 15)):
            seconds = figures.get(name, OURS, field)
            yield Ratio(name, f"seconds to start, {cache}", seconds, at_most=limit)


def _host_ratios(figures: Figures) -> Iterator[Ratio]:
    for name in _SPIKFORMERS:
        yield Ratio(name, "speed-up of the host", _speed_up(figures, name, "host_us"), at_least=1)


def _compiled_ratios(figures: Figures) -> Iterator[Ratio]:
    for name, infers in itertools.product(catalog.ALL, _MODES):
        get = functools.partial(figures.get, case := case_name(name, infers), OURS)
        yield Ratio(case, "speed-up", _speed_up(figures, case), at_least=1.2)
        yield Ratio(case, "speed-up in GPU time", _speed_up(figures, case, "gpu_us"))
        yield Ratio(case, "over its products", get() / get("products_us"))
        if infers:
            continue
        smaller = figures.least(name, _COMPILED_PEERS, "reserved_gib")
        yield Ratio(name, "the smaller peer's reserved GiB", smaller)
        if name in catalog.FUSED:
            yield Ratio(name, "over its GPU time", get() / get("gpu_us"), at_most=1.1)
            yield Ratio(name, "BatchNorms left unfused", get("unfused_norms"), at_most=0)
    for infers, target in _MODES.items():  # A network that is missing makes it NaN.
        logs = (math.log(_speed_up(figures, case_name(n, infers))) for n in catalog.NETWORKS)
        yield Ratio(case_name(MEAN, infers), "speed-up", math.exp(statistics.fmean(logs)), target)


def _optimized_ratios(figures: Figures) -> Iterator[Ratio]:
    def over(network: str, first: str, second: str, field: str = "us") -> float:
        return figures.get(network, first, field) / figures.get(network, second, field)

    for name in catalog.FUSED:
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


COMPILED = _part(_compiled_jobs(), _compiled_ratios)
STARTS = _part(
    (job._replace(starts_twice=True) for job in _jobs(catalog.NETWORKS, {OURS: _COMPILED})),
    _start_ratios,
)._replace(rounds=2, batch_seconds=0.01)
HOSTS = _part(_jobs([*_SPIKFORMERS, "MS transformer"], _CONTENDERS), _host_ratios)._replace(
    smoke_cases=["MS transformer"], rounds=9, times_host=True
)
OPTIMIZED = _part(
    [
        *_jobs(_NATIVE, {_OPTIMIZE: Setup("native", "optimize", 1.3)}),
        *_jobs(catalog.FUSED, {_CONVERTED: Setup("converted", "optimize", 1.5)}),
        *_jobs(catalog.FUSED, {"convert and compile": _COMPILED}),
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
