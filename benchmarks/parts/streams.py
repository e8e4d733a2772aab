"""One time step of a small network at a time: `Stream` and `forward_step`, beside their peers."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import clocks
import small_models
import torch
from part import OURS, SCRATCH, Figures, Job, Part, Ratio, Setting, Subject
from torch import Tensor

PLAIN, ONNX = "plain torch", "onnxruntime"
WINDOW = 20  # The steps between two backward passes.
_Stepper = Callable[[Tensor], Any]


class Case(NamedTuple):
    sizes: tuple[int, ...]
    batch: int
    recurrent: int = 1
    work: str = "inference"  # Or "with gradients", or "and backward".

    def __str__(self) -> str:
        kind = "recurrent" if self.recurrent else "feed-forward"
        return f"{'-'.join(map(str, self.sizes))} {kind}, batch {self.batch}, {self.work}"


USUAL = Case((40, 96, 80, 12), 1)
STREAMS = [USUAL, Case((700, 256, 256, 20), 1, 2), Case((64, 128, 128, 128, 10), 16, 0)]
STEPS = [
    case._replace(work=work)
    for case in (USUAL, STREAMS[2])
    for work in ("with gradients", "and backward")
]


def _plain(model: Any, x: Tensor) -> tuple[_Stepper, Callable[[], None]]:
    """Returns the step, and what returns it to rest."""
    step = small_models.PlainStep(model)
    states = step.at_rest(x[0])

    def run(frame: Tensor) -> Tensor:
        output, *states[:] = step(frame, *states)
        return output  # type: ignore[no-any-return]

    return run, lambda: states.__setitem__(slice(None), step.at_rest(x[0]))


def _onnx(model: Any, x: Tensor) -> _Stepper:
    """The plain step's own file, on one thread, which is fastest at these sizes."""
    import onnxruntime

    step, path = small_models.PlainStep(model).eval(), os.path.join(os.environ[SCRATCH], "s.onnx")
    states = step.at_rest(x[0])
    names = [f"state{place}" for place in range(len(states))]
    torch.onnx.export(step, (x[0], *states), path, input_names=["x", *names], verbose=False)
    (options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    given = {name: state.numpy() for name, state in zip(names, states, strict=True)}

    def run(frame: Any) -> Any:
        given["x"] = frame
        output, *states = session.run(None, given)
        given.update(zip(names, states, strict=True))
        return output

    return run


def _forward_steps(model: Any) -> _Stepper:
    calls = [getattr(layer, "forward_step", layer) for layer in model]
    return lambda frame: functools.reduce(lambda x, call: call(x), calls, frame)


def _build(case: Case, name: str, setting: Setting) -> Subject:
    torch.set_num_threads(1)
    library, learns = setting.library, case.work != "inference"
    model = small_models.network(library, case.sizes, case.recurrent, stateful=True)
    x = torch.rand(WINDOW, case.batch, case.sizes[0], device=setting.device)
    frames: Sequence[Any] = x.unbind()
    with torch.no_grad():
        expected = model.to(setting.device)(x)
    (reset := functools.partial(library.reset, model))()
    with torch.set_grad_enabled(learns):
        if name == ONNX:
            step, frames = _onnx(model, x), [*x.numpy()]
        elif name == PLAIN:
            step, reset = _plain(model, x)  # type: ignore[assignment]
        else:
            step = _forward_steps(model) if learns else library.Stream(model, x)

    @torch.set_grad_enabled(learns)
    def window() -> list[Any]:
        outputs = [*map(step, frames)]
        if case.work == "and backward":
            torch.stack(outputs).sum().backward()
        if learns:
            reset()
        return outputs

    found = torch.stack([*map(torch.as_tensor, window())])
    assert (found != expected).sum() < 0.02 * expected.sum(), "its spikes differ"
    is_gpu = setting.device.type == "cuda"
    inspect = functools.partial(clocks.profiled, device=setting.device) if is_gpu else None
    return Subject(lambda: window, inspect=inspect)


def _part(cases: Sequence[Case], device: str) -> Part:
    def peers(case: Case) -> list[str]:
        return [PLAIN, *[ONNX] * (case in STREAMS and device == "cpu")]

    def ratios(figures: Figures) -> Iterator[Ratio]:
        for case in cases:
            yield Ratio(case, "µs a step", figures.get(case) / WINDOW)
            for peer in peers(case):
                targets = {(USUAL, PLAIN): 3.0, (USUAL, ONNX): 1.0}
                target = 1 if case in STEPS[:2] else targets.get((case, peer), -math.inf)
                speed_up = figures.get(case, peer) / figures.get(case)
                yield Ratio(case, f"speed-up over {peer}", speed_up, target)

    jobs = [
        Job(str(case), name, functools.partial(_build, case, name), is_peer=name != OURS)
        for case, name in itertools.chain(*([(c, n) for n in (OURS, *peers(c))] for c in cases))
    ]
    packages = ["numba", "onnxruntime"] if device == "cpu" else ["triton"]
    return Part(jobs, ratios, [USUAL, STEPS[1]], packages, device, rounds=31, batch_seconds=0.01)


ON_A_CPU, ON_A_GPU = _part([*STREAMS, *STEPS], "cpu"), _part([*STREAMS, *STEPS[:2]], "cuda")
