"""One step of SGD on a whole network, and how the pool starts and times it."""

import logging
import os
import time
from collections.abc import Callable
from logging.handlers import BufferingHandler
from typing import Any

import clocks
import torch
from part import SCRATCH, Row, Setting, Step, Subject
from torch import Tensor, nn

_FIRST_STEPS = 2  # The second may compile again, since the first has left states behind.
_WARM_UPS = 5


class Training:
    """Holds a model, its batch and its optimizer. `is_narrow` turns bfloat16 autocast on."""

    def __init__(
        self,
        model: nn.Module,
        x: Tensor,
        labels: Tensor,
        setting: Setting,
        is_narrow: bool,
        rate: float,
    ) -> None:
        self.model, self.x, self.labels = model, x, labels
        self.library, self.device = setting.library, setting.device
        # A CPU may take seconds for one convolution in bfloat16.
        is_narrow = is_narrow and not setting.is_smoke
        self.autocast = lambda: torch.autocast(self.device.type, torch.bfloat16, is_narrow)
        self.forward: Callable[..., Any] = model
        self.optimizer = torch.optim.SGD(model.parameters(), lr=rate)

    def compile(self) -> None:
        """Applies a compiler, if it has one."""

    def reset(self) -> None:
        """Returns the model to rest, if its caller has to."""

    def train(self, forward: Callable[..., Any], penalty: Step | None = None) -> Tensor:
        """The scores are the output's mean over time."""
        self.optimizer.zero_grad()
        with self.autocast():
            loss = nn.functional.cross_entropy(forward(self.x).mean(0), self.labels)
        (loss + penalty() if penalty else loss).backward()
        self.optimizer.step()
        self.reset()
        return loss.detach()

    def step(self) -> Tensor:
        return self.train(self.forward)

    def inspect(self, step: Step) -> Row:
        assert step().isfinite(), "the loss is not finite"
        return clocks.profiled(step, self.device)


def subject(
    make: Callable[[], Training],
    setting: Setting,
    *,
    is_peer: bool,
    compiler: str,
    tunes_cudnn: bool = True,
) -> Subject:
    """Compiles beside the others, but lets cuDNN time its kernels only when it is alone.

    cuDNN keeps its choices apart for `deterministic`, so our first steps leave none behind.
    `compiler` is "torch", the name of one of ours, or empty. The start counts from `make`.
    """
    cudnn, log, spent = torch.backends.cudnn, BufferingHandler(10_000), []
    logger = logging.getLogger(setting.library.__name__)
    logger.setLevel(logging.INFO)
    logger.addHandler(log)
    os.environ["SNN_CACHE_DIR"] = os.environ[SCRATCH]  # So the start is with a cold cache.

    def timed(step: Step, calls: int = 1) -> None:
        spent.append(clocks.wall_us(step, setting.device, calls) * calls / 1e6)

    cudnn.benchmark, cudnn.deterministic, started = False, True, time.perf_counter()
    (training := make()).compile()
    spent.append(time.perf_counter() - started)
    if not is_peer:  # A peer may tune its kernels in its first step, and must then be alone.
        timed(training.step, _FIRST_STEPS)
    cudnn.benchmark, cudnn.deterministic = tunes_cudnn, False

    def tune(step: Step) -> Row:
        if compiler == "torch":
            timed(lambda: training.train(training.model))
        else:  # This also records its CUDA graphs, which takes more memory for a moment.
            timed(step, _WARM_UPS)
        return {}

    def warm_up(step: Step) -> Row:
        timed(step, _WARM_UPS if compiler == "torch" else 1)
        lines = [record.getMessage() for record in log.buffer]
        row: Row = {"start_s": sum(spent), "log": lines}
        if compiler and not is_peer:
            row["unfused_norms"] = sum("is not fused" in line for line in lines)
        return row

    return Subject(lambda: training.step, tune, warm_up, training.inspect)
