"""The seconds that a new neuron's first training step takes, in a new process.

The clock starts once torch is ready. It includes tracing, and importing the backend's library.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import workloads

from snncore.tools import measuring

STEPS = (4, 16, 1000)


def measure(backends: list[str]) -> list[dict[str, Any]]:
    def cold_then_warm(backend: str, steps: int) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            caches = ("SNN_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
            environment = os.environ | dict.fromkeys(caches, folder) | {"SNN_BACKEND": backend}
            command = [sys.executable, __file__, str(steps)]
            cold, warm = (float(subprocess.check_output(command, env=environment)) for _ in "12")
        return {"backend": backend, "steps": steps, "cold_s": cold, "warm_s": warm}

    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as pool:
        runs = [pool.submit(cold_then_warm, name, steps) for name in backends for steps in STEPS]
    return [run.result() for run in runs]


def main() -> None:
    case = workloads.Case("fatigue", (int(sys.argv[1]), 1 << 15))
    x, gradient, *_ = workloads.draw(case, torch.device("cuda"))
    measuring.work(torch.relu, x, gradient)()
    torch.cuda.synchronize()
    started = time.perf_counter()
    measuring.work(workloads.our_layer(case, None, x.device), x, gradient)()
    torch.cuda.synchronize()
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main()
