"""Runs some contenders in a process of their own, for gpu.py.

It reads its task from standard input, compiles, and waits for another line before it times. So all
workers can compile at once, and each then has the machine to itself.
"""

import gc
import json
import os
import statistics
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
import workloads
from contenders import AUTO, COMPILED, CONTENDERS, OURS, RELU, differences, require_agreement
from workloads import Case

import snncore
from snncore.tools import measuring

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
_WARM_UPS = 3  # TorchScript compiles on its third call.
_ROUNDS_IF_HOST_BOUND = 7


def check(name: str, case: Case, work: measuring.Work, tensors: Any) -> dict[str, float]:
    """Ours against the step function under autograd, and a peer against ours."""
    oracle = workloads.our_layer(case, "reference" if name in OURS else None, DEVICE)
    results = work()
    found = differences(results, measuring.work(oracle, *tensors)())
    require_agreement(name, case, found)
    if workloads.formats(case):  # Then report what the formats change.
        x, gradient = tensors
        plain = workloads.our_layer(case._replace(variant=""), None, DEVICE)
        wide = None if gradient is None else gradient.to(x.dtype)
        found = differences(results, measuring.work(plain, x, wide)())
    return found._asdict()


def replay_microseconds(layer: measuring.Layer, case: Case) -> float:
    return 1000 * measuring.replay_ms(measuring.work(layer, *workloads.draw(case, DEVICE)), DEVICE)


def kept_bytes(layer: measuring.Layer, *inputs: torch.Tensor) -> int:
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda t: t):
        layer(*inputs)
    return sum(sizes)


def measure(case: Case, layers: dict[str, measuring.Layer]) -> dict[str, dict[str, Any]]:
    x, _, *later = tensors = workloads.draw(case, DEVICE)
    works = {name: measuring.work(layer, *tensors) for name, layer in layers.items()}
    rows: dict[str, dict[str, Any]] = {
        name: {} if name == RELU else check(name, case, work, tensors)
        for name, work in works.items()
    }
    # The host's speed drifts, so contenders that it bounds take turns.
    rounds = _ROUNDS_IF_HOST_BOUND if x.numel() < 1 << 20 and len(works) > 1 else 1
    times = [[snncore.time_ms(work, DEVICE) for work in works.values()] for _ in range(rounds)]
    for (name, work), series in zip(works.items(), zip(*times, strict=True), strict=True):
        rows[name]["us"] = 1000 * statistics.median(series)
        rows[name]["peak_bytes"] = measuring.peak_bytes(work, DEVICE)
        if name == AUTO and case.is_training:
            rows[name]["kept_bytes"] = kept_bytes(layers[name], x, *later)
    return rows


def prepare(case: Case, names: list[str]) -> dict[str, measuring.Layer]:
    x, *_ = tensors = workloads.draw(case, DEVICE)
    takers = [name for name in names if case in CONTENDERS[name].cases]
    layers = {name: CONTENDERS[name].make(case, x) for name in takers}
    for layer in [*layers.values()] * _WARM_UPS:
        measuring.work(layer, *tensors)()
    return layers


def main() -> None:
    task = json.loads(input())
    names, folder = task["names"], Path(task["folder"])
    prepared = {}
    rows: list[dict[str, Any]] = []

    def fail(case: Case) -> None:
        traceback.print_exc()
        reason = traceback.format_exception_only(sys.exception())[0].strip()[:300]
        rows.extend({"name": name, "case": case, "failed": reason} for name in names)

    for case in (workloads.ALL[index] for index in task["cases"]):
        try:
            prepared[case] = prepare(case, names)
        except Exception:
            fail(case)
        torch.cuda.empty_cache()
    gc.collect()
    gc.freeze()  # Or each later collection would walk all that the compilers left.
    (folder / "ready").touch()
    input()
    measured = {}
    for case, layers in prepared.items():
        try:
            measured[case] = measure(case, layers)
        except Exception:
            fail(case)
    # Last, since a capture that fails can leave the process unable to run anything.
    for case in filter(measured.__contains__, workloads.REPLAYED):
        try:
            for name in measured[case].keys() & {*OURS, COMPILED, RELU}:
                measured[case][name]["replay_us"] = replay_microseconds(prepared[case][name], case)
        except Exception:
            fail(case)
    rows += [{"name": n, "case": c} | row for c in measured for n, row in measured[c].items()]
    (folder / "rows.json").write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
    os._exit(0)  # An orderly exit takes seconds, for which the next worker would wait.
