"""One step of SGD on models that loop over time: as written, lifted, and rewritten by hand."""

import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import agreement
import clocks
import loop_models
import membrane_models
import peers
import torch
import training
from part import OURS, SCRATCH, Figures, Job, Part, Ratio, Row, Setting, Step, Subject
from torch import Tensor, nn

from parts import cpu, first_call

PLAIN, GRAPH, BY_HAND = "plain", "plain, CUDA graph", "by hand"
EXACT = "snncore, float64"  # It is only checked.
START = "snncore, start"  # As ours, but without cuDNN's optional search, which would count in it.
_Make = Callable[["Case", Any], nn.Module]  # It also takes the library.


class Case(NamedTuple):
    model: str
    steps: int

    def __str__(self) -> str:
        return f"{self.model}, T = {self.steps}"


class Model(NamedTuple):
    shape: tuple[int, ...]  # Of one step's input.
    classes: int
    looped: _Make
    by_hand: _Make | None = None
    gib: float = 0.005  # About what it needs for each step.
    is_narrow: bool = False
    rounding: float = 1e-5  # This and the gain are for `agreement.check`.
    gain: float = 1


def _resnet_by_hand(case: Case, library: Any) -> nn.Module:
    options = {"surrogate": library.surrogate.ATan(), "detach_reset": True}
    return membrane_models.resnet18(lambda: library.LIF(**options))


def _converted(cls: type[nn.Module]) -> _Make:
    return lambda _, library: library.convert(cls())


MODELS = {
    "MLP": Model(
        (128, 784),
        10,
        lambda case, _: loop_models.Mlp(case.steps),
        lambda case, library: library.convert(loop_models.MlpByHand(case.steps)),
    ),
    "Speech": Model(
        (128, 700), 20, lambda *_: loop_models.Speech(), _converted(loop_models.SpeechByHand)
    ),
    "Events": Model(
        (64, 2, 34, 34),
        10,
        lambda *_: loop_models.Events(),
        _converted(loop_models.EventsByHand),
        gib=0.015,
        rounding=2**-11,  # cuDNN may use TF32.
        gain=4,
    ),
    "ResNet-18": Model(
        (64, 3, 224, 224),
        1000,
        lambda *_: membrane_models.resnet18(loop_models.LoopedLif),
        _resnet_by_hand,
        gib=1.2,
        is_narrow=True,
        rounding=2**-8,
    ),
    "SpikingJelly": Model(
        (64, 2, 32, 32),
        10,
        lambda *_: loop_models.SingleSteps(),
        _converted(loop_models.MultiStep),
        gib=0.1,
        is_narrow=True,
        rounding=2**-8,
        gain=4,
    ),
    "Norse": Model((32, 128), 11, lambda *_: loop_models.NorseCells()),
    "over_time": Model((64, 40), 12, lambda *_: loop_models.AdaptiveStep()),
}
SNNTORCH = [Case("MLP", 25), Case("Speech", 100), Case("Events", 100)]
# Each with the most that it may take, in times of its multi-step form.
MULTI_STEP = {Case("ResNet-18", 4): 1.1, Case("SpikingJelly", 16): 1.3}
OTHERS = [Case("Norse", 50), Case("over_time", 150)]
STARTS = [Case(case.model, steps) for case in SNNTORCH for steps in (100, 1000)]


class LoopTraining(training.Training):
    def __init__(self, case: Case, contender: str, setting: Setting) -> None:
        self.case, self.contender, self.setting = case, contender, setting
        spec = MODELS[case.model]
        batch, *features = spec.shape
        if setting.is_smoke:
            case, batch = case._replace(steps=min(case.steps, 4)), 2
            features = [3, 32, 32] if case.model == "ResNet-18" else features
        torch.manual_seed(0)
        make = spec.by_hand if contender == BY_HAND and spec.by_hand else spec.looped
        model = make(case, setting.library).to(setting.device)
        shape = [batch, *features] if case.model == "MLP" else [case.steps, batch, *features]
        x = (torch.rand(shape, device=setting.device) < 0.2).float()
        labels = torch.randint(spec.classes, (batch,), device=setting.device)
        dtype = torch.bfloat16 if spec.is_narrow else torch.float32
        super().__init__(model, x, labels, setting, dtype, rate=1e-4)
        self._replay: tuple[Callable[[], None], Tensor] | None = None

    def widen(self) -> "LoopTraining":
        self.model.double()
        self.x = self.x.double()
        return self

    def compile(self) -> None:
        if isinstance(step := self.model, loop_models.AdaptiveStep):
            run = self.library.over_time(step) if self.contender == OURS else self._loop
            self.forward = lambda x: run(x, step.at_rest(x))[0]
        elif self.contender in (OURS, START):
            self.library.compile(self.model)
        elif self.contender == BY_HAND:
            self.library.compile(self.model, stateless=True)

    def _loop(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        outputs = []
        for x_t in x:
            output, state = self.model(x_t, state)
            outputs.append(output)
        return torch.stack(outputs), state

    def reset(self) -> None:
        if type(self.model) is loop_models.SingleSteps:
            peers.reset_spikingjelly(self.model)

    def step(self) -> Tensor:
        if self.contender != GRAPH:
            return super().step()
        replay, loss = self._replay = self._replay or clocks.captured(super().step)
        replay()
        return loss

    def inspect(self, step: Step) -> Row:
        row = super().inspect(step)
        return row | self.check() if self.contender == OURS else row

    def check(self) -> Row:
        """Compares a step with the plain model's, whose seed gives it the same batch."""
        spec, plain = MODELS[self.case.model], LoopTraining(self.case, PLAIN, self.setting)
        plain.compile()
        return agreement.check(self, plain, spec.rounding, spec.gain)


def _build(case: Case, contender: str, setting: Setting) -> Subject:
    first_call.keep_caches_in(os.environ[SCRATCH])
    torch.set_num_threads(1 if setting.is_smoke else cpu.THREADS)
    is_peer = contender in (PLAIN, GRAPH)
    return training.subject(
        LoopTraining(case, contender, setting),
        setting,
        is_peer=is_peer,
        compiler="" if is_peer else "compile",
        tunes_cudnn=contender != START,
    )


def _check_exactly(case: Case, setting: Setting) -> Subject:
    """In bfloat16 a deep network's spikes go their own way. In float64, on tiny inputs, none do."""
    torch.set_num_threads(1)
    tiny = setting._replace(is_smoke=True)
    ours, plain = (LoopTraining(case, name, tiny).widen() for name in (OURS, PLAIN))
    ours.compile()
    for _ in range(5):  # So the checked step is replayed.
        ours.step()
    return Subject(None, figures=agreement.check(ours, plain, 1e-12, MODELS[case.model].gain))


def _job(case: Case, contender: str) -> Job:
    """Each of ours has a process, and so a cold cache. Those that start quickly share one."""
    is_peer, spec = contender in (PLAIN, GRAPH), MODELS[case.model]
    is_quick = is_peer or (contender == BY_HAND and case in SNNTORCH)
    return Job(
        str(case),
        contender,
        functools.partial(_build, case, contender),
        process=contender if is_quick else f"{case}, {contender}",
        gib=0.8 + spec.gib * case.steps,
        is_peer=is_peer,
        needs_gpu=contender == GRAPH,
        has_baseline=not is_peer,
    )


def _jobs() -> Iterator[Job]:
    yield from (_job(case, name) for case in SNNTORCH for name in (OURS, BY_HAND, PLAIN, GRAPH))
    yield from (_job(case, name) for case in MULTI_STEP for name in (OURS, BY_HAND))
    for case in MULTI_STEP:
        yield Job(
            str(case), EXACT, functools.partial(_check_exactly, case), f"{case}, {EXACT}", gib=1
        )
    yield from (_job(case, name) for case in OTHERS for name in (OURS, PLAIN))
    yield from (_job(case, START) for case in STARTS)


def _speed_up(figures: Figures, case: Case, least: float = -math.inf) -> Ratio:
    return Ratio(case, "speed-up", figures.get(case, PLAIN) / figures.get(case), least)


def _over_by_hand(figures: Figures, case: Case, most: float = math.inf) -> Ratio:
    return Ratio(case, "over by hand", figures.get(case) / figures.get(case, BY_HAND), at_most=most)


def _agreement(figures: Figures) -> Iterator[Ratio]:
    for case in figures.rows:
        error = figures.get(case, OURS, "error_over_allowed")
        yield Ratio(case, "error over the allowed", error, at_most=1)
        error = figures.get(case, EXACT, "error_over_allowed")
        yield Ratio(case, "error over the allowed, in float64", error, at_most=1)


def _ratios(figures: Figures) -> Iterator[Ratio]:
    for case, most in (dict.fromkeys(SNNTORCH, 1.2) | MULTI_STEP).items():
        yield _over_by_hand(figures, case, most)
        on_gpu = figures.get(case, OURS, "gpu_us") / figures.get(case, BY_HAND, "gpu_us")
        yield Ratio(case, "GPU time over by hand", on_gpu)
    for case in SNNTORCH:
        over_plain, over_graph = (30, 5) if case.steps == 100 else (-math.inf, -math.inf)
        yield _speed_up(figures, case, over_plain)
        speed_up = figures.get(case, GRAPH) / figures.get(case)
        yield Ratio(case, "speed-up over the CUDA graph", speed_up, over_graph)
    yield from (_speed_up(figures, case) for case in OTHERS)
    for case in STARTS:
        yield Ratio(case, "seconds to start", figures.get(case, START, "start_s"), at_most=15)
    yield from _agreement(figures)


def _cpu_ratios(figures: Figures) -> list[Ratio]:
    mlp = SNNTORCH[0]
    return [_speed_up(figures, mlp, least=5), _over_by_hand(figures, mlp), *_agreement(figures)]


LOOPS = Part(
    [*_jobs()],
    _ratios,
    smoke_cases=[SNNTORCH[0]],
    packages=["triton", "snntorch", "spikingjelly", "norse"],
    batch_seconds=0.05,
    baseline_shares_process=False,
    patience=55,
    limit=200,
)
ON_A_CPU = LOOPS._replace(
    jobs=[_job(SNNTORCH[0], name) for name in (OURS, BY_HAND, PLAIN)],
    ratios=_cpu_ratios,
    packages=["numba", "snntorch"],
    device="cpu",
    batch_seconds=0.3,
    patience=300,
    limit=math.inf,
)
