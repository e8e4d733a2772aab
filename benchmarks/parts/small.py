"""Training steps in which the host sets the pace: small networks, varying lengths, ensembles."""

import copy
import functools
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import clocks
import small_models
import torch
from part import OURS, Figures, Job, Part, Ratio, Setting, Step, Subject
from torch import Tensor, nn

from parts import cpu

EAGER, LINEAR, LOOP = "eager", "one Linear", "a loop over the models"
_BATCHES = 64  # A step takes each of them in turn.


class Case(NamedTuple):
    sizes: tuple[int, ...]
    recurrent: int
    batch: int
    steps: tuple[int, int] = (100, 100)  # The least and the most.
    members: int = 0

    def __str__(self) -> str:
        kind = "recurrent" if self.recurrent else "feed-forward"
        steps = " to ".join(map(str, dict.fromkeys(self.steps)))
        name = f"{'-'.join(map(str, self.sizes))} {kind}, batch {self.batch}, T = {steps}"
        return f"{self.members} of {name}" if self.members else name


FIXED = Case((140, 256, 256, 20), 2, 128)
VARYING = FIXED._replace(steps=(60, 140))
_OTHER = Case((80, 512, 512, 512, 35), 0, 64, (200, 200))
# Each case whose T varies, and that with its mean.
LENGTHS = {VARYING: FIXED, _OTHER._replace(steps=(50, 350)): _OTHER}
ENSEMBLE = Case((40, 128, 10), 1, 16, members=64)
ENSEMBLES = [ENSEMBLE, ENSEMBLE._replace(recurrent=0), Case((20, 64, 64, 5), 2, 32, (50, 50), 16)]


def _batches(case: Case, setting: Setting) -> tuple[Iterator[Tensor], Tensor]:
    lengths = random.Random(0).choices(range(case.steps[0], case.steps[1] + 1), k=_BATCHES)
    shapes = [setting.shape((steps, case.batch)) for steps in lengths]
    known = {shape: torch.rand(*shape, case.sizes[0], device=setting.device) for shape in shapes}
    labels = torch.randint(case.sizes[-1], shapes[0][1:], device=setting.device)
    return itertools.cycle([known[shape] for shape in shapes]), labels


def _subject(loss: Step, parameters: Any, setting: Setting, warm_ups: int) -> Subject:
    optimizer, device = torch.optim.Adam(parameters, 1e-4, fused=True), setting.device

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    inspect = functools.partial(clocks.profiled, device=device)
    clocks.wall_us(step, device, 2 if setting.is_smoke else warm_ups)
    return Subject(lambda: step, inspect=inspect if device.type == "cuda" else None)


def _single(case: Case, name: str, setting: Setting) -> Subject:
    model = small_models.classifier(setting.library, case.sizes, case.recurrent)
    if name == LINEAR:
        model = small_models.Classifier(nn.Identity(), case.sizes[0], case.sizes[-1])
    model.to(setting.device)
    if name == OURS:
        setting.library.compile(model)
    batches, labels = _batches(case, setting)

    def loss() -> Tensor:
        return nn.functional.cross_entropy(model(next(batches)), labels)

    return _subject(loss, model.parameters(), setting, 2 * _BATCHES)


def _ensemble(case: Case, name: str, setting: Setting) -> Subject:
    torch.set_num_threads(cpu.THREADS)
    first = small_models.classifier(setting.library, case.sizes, case.recurrent).to(setting.device)
    models = [copy.deepcopy(first) for _ in range(setting.shape([case.members])[0])]
    with torch.no_grad():
        for parameter in nn.ModuleList(models).parameters():
            parameter.mul_(1 + 0.1 * torch.randn_like(parameter))
    batches, labels = _batches(case, setting)
    stacked, x = torch.func.stack_module_state(models)[0], next(batches)

    def loss_of(model: Any) -> Tensor:
        return nn.functional.cross_entropy(model(x), labels)

    def mapped_loss(parameters: dict[str, Tensor]) -> Tensor:
        return loss_of(functools.partial(torch.func.functional_call, first, parameters))

    losses = torch.vmap(mapped_loss)
    torch.testing.assert_close(
        losses(stacked)[:2], torch.stack([*map(loss_of, models[:2])]), rtol=0.01, atol=0
    )
    if name == OURS:
        return _subject(lambda: losses(stacked).sum(), stacked.values(), setting, 2)

    def in_turn() -> Tensor:
        """Each model's backward pass follows its forward pass, while its tensors are cached."""
        for model in models[:-1]:
            loss_of(model).backward()
        return loss_of(models[-1])

    return _subject(in_turn, nn.ModuleList(models).parameters(), setting, 2)


def _ensemble_jobs() -> Iterator[Job]:
    for case, name in itertools.product(ENSEMBLES, (OURS, LOOP)):
        yield Job(str(case), name, functools.partial(_ensemble, case, name), "ensembles")


def _ensemble_ratios(target: float, figures: Figures) -> Iterator[Ratio]:
    for case in ENSEMBLES:
        speed_up = figures.get(case, LOOP) / figures.get(case)
        yield Ratio(case, "speed-up", speed_up, target if case.members == 64 else -math.inf)


def _jobs() -> Iterator[Job]:
    """A case shares a process with those that it is compared with, since hosts' speeds vary."""
    for varying, fixed in LENGTHS.items():
        pairs: Sequence[Any] = [
            *itertools.product((fixed, varying), (OURS, EAGER)),
            (fixed, LINEAR),
        ]
        for case, name in pairs:
            build = functools.partial(_single, case, name)
            yield Job(str(case), name, build, str(fixed), has_baseline=name == OURS)
    yield from _ensemble_jobs()


def _ratios(figures: Figures) -> Iterator[Ratio]:
    for varying, fixed in LENGTHS.items():
        most = (1.3, 300) if fixed == FIXED else (math.inf, math.inf)
        cost = figures.get(varying) / figures.get(fixed)
        yield Ratio(varying, "over a fixed T", cost, at_most=most[0])
        extra = figures.get(fixed, OURS, "host_us") - figures.get(fixed, LINEAR, "host_us")
        yield Ratio(fixed, "the host's µs beyond one Linear", extra, at_most=most[1])
    yield from _ensemble_ratios(10, figures)


SMALL = Part(
    [*_jobs()],
    _ratios,
    [VARYING, ENSEMBLES[2]],
    ["triton"],
    rounds=7,
    batch_seconds=0.15,
    times_host=True,
)
ENSEMBLES_ON_A_CPU = Part(
    [*_ensemble_jobs()], functools.partial(_ensemble_ratios, 1), ENSEMBLES[2:], ["numba"], "cpu"
)
