"""Compares a tiny layer's time with that of another checkout. It exits with 1 if ours is slower.

The host bounds such a layer, and its speed differs between processes by more than a change does.
So the other checkout is imported into this process under another name, and the two take turns.
"""

import argparse
import importlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tables import finish, print_row

import snncore
from snncore.tools import measuring

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
_PLUGIN = "triton" if DEVICE.type == "cuda" else "numba"
_PACKAGES = ("snncore", f"plugins/snn_{_PLUGIN}/snn_{_PLUGIN}")
_SHAPE = (4, 4, 1024)
_ROUNDS, _CALLS = 201, 50
_TARGET = "LIF, training"


def import_renamed(checkout: Path, folder: Path) -> Any:
    def renamed(text: str) -> str:
        return text.replace("snncore", "snnother").replace("snn_", "snnother_")

    for package in (checkout / name for name in _PACKAGES):
        for path in package.rglob("*.py"):
            copy = folder / renamed(str(path.relative_to(package.parent)))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(renamed(path.read_text()))
    (info := folder / "snnother-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: snnother\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[snnother]\n{_PLUGIN} = snnother_{_PLUGIN}\n")
    sys.path.append(str(folder))
    return importlib.import_module("snnother")


def works(library: Any) -> dict[str, Callable[[], object]]:
    x, gradient = measuring.draw(_SHAPE, torch.float32, DEVICE)
    nodes = importlib.import_module(f"{library.__name__}.compat.spikingjelly.neuron")
    lif, frozen = library.LIF(surrogate=library.surrogate.ATan()), x.detach()
    step, params, stream = library.steps.leaky, dict(lif.params), library.LIF(stateful=True)

    def from_rest(layer: Any) -> Callable[[], object]:
        return measuring.work(lambda x: layer.reset() or layer(x), x, gradient)

    return {
        _TARGET: measuring.work(lif, x, gradient),
        "LIF, inference": measuring.work(lif, x, None),
        "PLIF, training": measuring.work(library.PLIF().to(DEVICE), x, gradient),
        "batch_first LIF, training": measuring.work(library.LIF(batch_first=True), x, gradient),
        "stateful LIF, training": from_rest(library.LIF(stateful=True)),
        "stateful LIF, streaming": lambda: stream(frozen),
        "MultiStepLIFNode, training": from_rest(nodes.MultiStepLIFNode()),
        "scan, training": measuring.work(lambda x: library.scan(step, x, params)[0], x, gradient),
    }


def microseconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    for _ in range(_CALLS):
        work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - started) / _CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "checkout", type=Path, help="a folder with the other version of the project"
    )
    checkout = parser.parse_args().checkout
    if not all((checkout / folder).is_dir() for folder in _PACKAGES):
        parser.error(f"{checkout} lacks {' or '.join(_PACKAGES)}. Make it with `git worktree add`.")
    os.environ["SNN_BACKEND"] = _PLUGIN
    ratios = {}
    with tempfile.TemporaryDirectory() as folder:
        ours, others = works(snncore), works(import_renamed(checkout, Path(folder)))
        relu = measuring.work(torch.relu, *measuring.draw(_SHAPE, torch.float32, DEVICE))
        print(f"On {DEVICE}, a ReLU trains in {1000 * snncore.time_ms(relu, DEVICE):.0f} us.\n")
        print_row(["", "this, us", "the other, us", "ratio"], header=True)
        for name in ours:
            rounds = [
                (microseconds(ours[name]), microseconds(others[name])) for _ in range(_ROUNDS)
            ]
            ratios[name] = statistics.median(mine / other for mine, other in rounds)
            times = (f"{statistics.median(series):.1f}" for series in zip(*rounds, strict=True))
            print_row([name, *times, f"{ratios[name]:.3f}"])
    finish([f"{_TARGET}: {ratios[_TARGET]:.3f} times the other's"] * (ratios[_TARGET] > 1))


if __name__ == "__main__":
    main()
