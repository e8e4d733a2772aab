"""Measures every figure in docs/performance.md on a GPU, in one run.

It writes them as JSON, then reports as report.py does, and exits with 1 if a target is missed.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import first_call
import report
import tilings
import torch
import workloads
from contenders import AUTO, BACKENDS, COMPILED, CONTENDERS, PEERS, RELU
from tables import versions
from workloads import Case

import snncore
from snncore import measuring

_BUILD = Path(__file__).parents[1] / "build"


class Worker:
    def __init__(self, names: list[str], cases: list[Case], parent: str) -> None:
        self.names, self.cases, self.folder = names, cases, Path(tempfile.mkdtemp(dir=parent))
        contender = CONTENDERS[names[0]]
        environment = os.environ | dict(contender.environment)
        if contender.site:
            paths = [str(_BUILD / contender.site), os.environ.get("PYTHONPATH", "")]
            environment["PYTHONPATH"] = os.pathsep.join(paths)
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("worker.py")],
            stdin=subprocess.PIPE,
            stdout=sys.stderr,
            env=environment,
        )
        indices = list(map(workloads.ALL.index, cases))
        self._tell({"names": names, "cases": indices, "folder": str(self.folder)})

    def _tell(self, message: object) -> None:
        assert self.process.stdin
        self.process.stdin.write(json.dumps(message).encode() + b"\n")
        self.process.stdin.flush()

    def is_compiling(self) -> bool:
        return self.process.poll() is None and not (self.folder / "ready").exists()

    def measure(self, patience: float) -> list[dict[str, Any]]:
        if self.process.poll() is None:
            self._tell("go")
        if self.process.wait() == 0:
            rows: list[dict[str, Any]] = json.loads((self.folder / "rows.json").read_text())
            return rows
        why = {"failed": f"its process exited with {self.process.returncode}"}
        if self.names == [COMPILED] and self.process.returncode < 0:
            why = {"skipped": f"it did not compile in {patience:.0f} s"}
        return [{"name": n, "case": case} | why for n in self.names for case in self.cases]


def tasks(with_peers: bool) -> Iterator[tuple[list[str], list[Case]]]:
    yield [RELU, AUTO], workloads.ALL
    for name in [*BACKENDS, *(PEERS if with_peers else ())]:
        cases = list(CONTENDERS[name].cases)
        # torch.compile takes a time that grows with T, so each T and dtype gets a process.
        share = (lambda case: (case.shape[0], case.dtype)) if name == COMPILED else (lambda _: ())
        for _, group in itertools.groupby(sorted(cases, key=share), share):
            yield [name], list(group)


def measure_all(with_peers: bool, patience: float) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        workers = [Worker(*task, folder) for task in tasks(with_peers)]
        deadline = time.monotonic() + patience
        while compiling := [worker for worker in workers if worker.is_compiling()]:
            for worker in compiling:
                if worker.names == [COMPILED] and time.monotonic() > deadline:
                    worker.process.kill()
            time.sleep(0.5)
        rows = []
        for worker in workers:
            print(f"{time.strftime('%X')} timing {worker.names[-1]}", file=sys.stderr)
            rows += worker.measure(patience)
        return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("outputs"), help="default: outputs")
    parser.add_argument("--no-peers", action="store_true", help="time only snncore and a ReLU")
    parser.add_argument(
        "--patience", type=float, default=110, help="seconds for torch.compile (default: 110)"
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and torch sees none")
    device = torch.device("cuda")
    rows = measure_all(not options.no_peers, options.patience)
    auto = snncore.explain(snncore.LIF(), torch.empty(1, 1, device=device)).backend
    figures = {
        "gpu": torch.cuda.get_device_name(),
        "versions": versions("torch", "triton", "numba-cuda", "spikingjelly", "snntorch"),
        "auto": auto,
        "copy_bytes_per_us": measuring.copy_bytes_per_ms(device) / 1000,
        "rows": rows,
        "tilings": tilings.measure(),
        "first_calls": first_call.measure(["auto", *(name for name in BACKENDS if name != auto)]),
    }
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "gpu.json").write_text(json.dumps(figures))
    report.publish(options.output / "gpu.json")


if __name__ == "__main__":
    main()
