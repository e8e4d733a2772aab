"""Measures the single layers of docs/performance.md on a GPU, in one run.

It saves them as JSON as they come, reports as report.py does, and exits with 1 on a missed target.
"""

import argparse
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
from snncore.tools import measuring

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

    def wait_until_ready(self) -> None:
        while self.process.poll() is None and not (self.folder / "ready").exists():
            time.sleep(0.1)

    def measure(self) -> list[dict[str, Any]]:
        if self.process.poll() is None:
            self._tell("go")
        if self.process.wait() == 0:
            rows: list[dict[str, Any]] = json.loads((self.folder / "rows.json").read_text())
            return rows
        why = f"its process exited with {self.process.returncode}"
        return [{"name": n, "case": case, "failed": why} for n in self.names for case in self.cases]


def tasks(with_peers: bool, compiled_steps: int) -> Iterator[tuple[list[str], list[Case]]]:
    yield [RELU, AUTO], workloads.ALL
    for name in [*BACKENDS, *(PEERS if with_peers else ())]:
        cases = list(CONTENDERS[name].cases)
        if name != COMPILED:
            yield [name], cases
            continue
        # It unrolls the loop, in a time that grows with T. So each T and dtype gets a process.
        for steps, dtype in sorted({(case.shape[0], case.dtype) for case in cases}):
            if steps <= compiled_steps:
                yield [name], [c for c in cases if (c.shape[0], c.dtype) == (steps, dtype)]


def stages(options: argparse.Namespace, auto: str | None) -> Iterator[tuple[str, list[Any]]]:
    with tempfile.TemporaryDirectory() as folder:
        workers = [Worker(*t, folder) for t in tasks(not options.no_peers, options.compiled_steps)]
        for worker in workers:
            worker.wait_until_ready()
        for worker in workers:
            print(f"{time.strftime('%X')} timing {worker.names[-1]}", file=sys.stderr)
            yield "rows", worker.measure()
    yield "first_calls", first_call.measure(["auto", *(name for name in BACKENDS if name != auto)])
    yield "tilings", tilings.measure()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("outputs"), help="default: outputs")
    parser.add_argument("--no-peers", action="store_true", help="time only snncore and a ReLU")
    parser.add_argument(
        "--compiled-steps",
        type=int,
        default=16,
        metavar="T",
        help="the longest loop for torch.compile (default: 16; 128 takes minutes)",
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and torch sees none")
    device = torch.device("cuda")
    figures: dict[str, Any] = {
        "gpu": torch.cuda.get_device_name(),
        "versions": versions("torch", "triton", "numba-cuda", "spikingjelly", "snntorch"),
        "auto": snncore.explain(snncore.LIF(), torch.empty(1, 1, device=device)).backend,
        "copy_bytes_per_us": measuring.copy_bytes_per_ms(device) / 1000,
        **{stage: [] for stage in ("rows", "first_calls", "tilings")},
    }
    torch.cuda.empty_cache()
    options.output.mkdir(parents=True, exist_ok=True)
    for stage, rows in stages(options, figures["auto"]):
        figures[stage] += rows
        (options.output / "gpu.json").write_text(json.dumps(figures))
    report.publish(options.output / "gpu.json")


if __name__ == "__main__":
    main()
