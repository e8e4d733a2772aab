"""Measures what `snncore.monitor` adds to a compiled training step, in one run on a GPU.

It exits with 1 on a missed target.
"""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import network_parts
import torch
from compiled_networks import OURS
from network_worker import NETWORKS, host_ms, kernel_times, step_ms, training_step
from networks import report_targets
from tables import print_row, versions
from targets import Target

import snncore

_TARGETED = "CIFAR Spikformer"
_WARM_UPS = 5


def rows_of(network: str) -> list[dict[str, Any]]:
    step, model = training_step(network, OURS)

    def monitored(is_in_loss: bool) -> None:
        """Each step has its own monitor, and takes every rate as a tensor."""
        with snncore.monitor(model) as monitor:

            def penalty() -> torch.Tensor:
                return torch.stack([*monitor.rates.values()]).square().mean()

            step(penalty=penalty if is_in_loss else None)
        if not is_in_loss:
            penalty()

    steps: dict[str, Callable[[], Any]] = {
        "No monitor": step,
        "Rates": functools.partial(monitored, False),
        "Rates in the loss": functools.partial(monitored, True),
    }
    rows: list[dict[str, Any]] = []
    for name, work in steps.items():
        for _ in range(_WARM_UPS):
            work()
        rows.append(
            {"network": network, "name": name, "ms": step_ms(work), "host_ms": host_ms(work)}
        )
    for row, work in zip(rows, steps.values(), strict=True):  # The profiler slows what follows it.
        for _ in range(_WARM_UPS):
            work()
        row["kernel_ms"] = kernel_times(work)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("outputs"), help="default: outputs")
    parser.add_argument(
        "--networks", nargs="+", choices=NETWORKS, default=[_TARGETED, "SEW-ResNet-18"]
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and torch sees none")
    torch.backends.cudnn.benchmark = True
    print(
        f"{torch.cuda.get_device_name()}; {versions('torch', 'triton')}; a tiny ReLU and its "
        f"backward take the host {network_parts.host_microseconds():.0f} µs\n"
    )
    rows = [row for network in options.networks for row in rows_of(network)]
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "monitoring.json").write_text(json.dumps(rows))
    print_row(["Network", "Monitored", "ms", "Host, ms", "GPU busy, ms"], header=True)
    for row in rows:
        values = (row["ms"], row["host_ms"], sum(row["kernel_ms"].values()))
        print_row([row["network"], row["name"], *(f"{value:.2f}" for value in values)])
    print()
    plain, *others = [row for row in rows if row["network"] == _TARGETED] or rows[:1]
    report_targets(
        [Target(f"{row['name']}, over none", row["ms"] / plain["ms"], 1.1) for row in others]
    )


if __name__ == "__main__":
    main()
