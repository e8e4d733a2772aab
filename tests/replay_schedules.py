"""Runs a random schedule of calls with CUDA graphs and without, and compares all results.

Start it in a new process, with a seed. Some faults strike only a process's first recording.
"""

import contextlib
import copy
import gc
import random
import sys
from unittest import mock

import torch
from torch import nn

import snncore
from snncore.compiler.cuda_graphs import cuda, recording

SHAPE = (4, 16384, 256)  # 64 MiB, so that cuBLAS's workspace fits where an activation was.
STEPS = 200
ACTIONS = {"forward": 10, "backward": 7, "evaluate": 3}
# Only in the second half, so that the process's first recording lives beside the others.
LATE_ACTIONS = ACTIONS | {"drop": 1, "free workspaces": 1}
GUARD = 85


def block(*others):
    return nn.Sequential(nn.Linear(256, 256), snncore.LIF(v_threshold=0.3), *others)


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = block(), block()

    def forward(self, x):
        y = self.first(x)
        torch._dynamo.graph_break()
        return self.second(y + x)


class Narrow(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = block(nn.Linear(256, 256))

    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            return self.layers(x).float()


def forward(models, inputs, choose):
    """One model, or two in a row."""
    chosen = choose.choices(models, k=choose.choice([1, 1, 2]))
    y = choose.choice(inputs)
    for model in chosen:
        y = model(y)
    return y, [*nn.ModuleList(chosen).parameters()]


def drop_recordings():
    with mock.patch.object(cuda, "free_bytes", return_value=-(1 << 50)):
        recording.make_room(torch.device("cuda", 0))
    gc.collect()


def new_guards():
    """Tensors that take whatever memory has just been freed."""
    torch.cuda.empty_cache()
    return [
        torch.full((mib << 20,), GUARD, dtype=torch.uint8, device="cuda") for mib in (1, 32, 32)
    ]


def run(models, inputs, seed):
    choose, found, guards = random.Random(seed), [], []
    streams = [torch.cuda.current_stream(), torch.cuda.Stream()]
    pending = {stream: [] for stream in streams}
    torch.cuda.synchronize()
    for count in range(STEPS):
        torch.manual_seed(count)
        actions = ACTIONS if 2 * count < STEPS else LATE_ACTIONS
        (action,) = choose.choices([*actions], actions.values())
        with torch.cuda.stream(stream := choose.choice(streams)):
            waiting = pending[stream]
            if action == "forward" and len(waiting) < 3:
                y, parameters = forward(models, inputs, choose)
                waiting.append(((y * inputs[0]).square().mean(), parameters))
                found.append(y.detach().sum(1))
            elif action in ("forward", "backward") and waiting:
                choose.shuffle(waiting)
                losses, groups = zip(*waiting[: choose.choice([1, 2])], strict=True)
                del waiting[: len(losses)]
                found += torch.autograd.grad(losses, [p for group in groups for p in group])
            elif action == "evaluate":
                with torch.no_grad():
                    found.append(forward(models, inputs, choose)[0].sum(1))
            elif action == "drop":
                drop_recordings()
                guards += new_guards()
            elif action == "free workspaces":  # Inductor does, and newer torch with any graph.
                torch._C._cuda_clearCublasWorkspaces()
                guards += new_guards()
    torch.cuda.synchronize()
    assert guards
    assert all((guard == GUARD).all() for guard in guards), "a replay wrote to another tensor"
    return found


@contextlib.contextmanager
def counting_replays():
    counts, replay = [], torch.cuda.CUDAGraph.replay
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", lambda g: counts.append(replay(g))):
        yield counts


def main(seed):
    torch.manual_seed(seed)
    plain = [model.cuda() for model in (block(), block(nn.Dropout(0.3)), Broken(), Narrow())]
    inputs = [torch.randn(SHAPE, device="cuda") for _ in range(3)]

    def results(**options):
        return run([snncore.compile(copy.deepcopy(m), **options) for m in plain], inputs, seed)

    with counting_replays() as replays:
        found = results()
    assert len(replays) > 100, len(replays)
    for place, (a, b) in enumerate(zip(found, results(cuda_graphs=False), strict=True)):
        error = ((a - b).norm() / b.norm()).item()
        assert error <= 1e-6, f"result {place} is off by {error} of its norm"
    print(f"{len(found)} results are equal, after {len(replays)} replays")


if __name__ == "__main__":
    main(int(sys.argv[1]))
