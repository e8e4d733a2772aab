"""Measures whole networks under `snncore.compile` beside compiled peers, in one run on a GPU.

It saves the figures as JSON, with each kernel's time, and exits with 1 on a missed target.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import network_parts
import torch
from network_worker import CONVERTED, NETWORKS, Setup
from networks import network_rows, report_targets
from tables import print_row, versions
from targets import Target

OURS = Setup("`convert` and `compile`", converted=True, replayed=True)
PEERS = [
    Setup(f"{name}, compiled", kernels, channels_last=True, compiled=True, replayed=True)
    for name, kernels in (("SpikingJelly Triton", "triton"), ("A plain loop", "loop"))
]
_SPEED_UPS = dict(zip(NETWORKS, (1.5, 1.4, 1.6, 1.4, 1.3, 1.3), strict=True))
_AT_ONCE = 2  # Networks. Each set-up holds its graphs' memory while it waits for its turn.


def targets(figures: dict[str, Any]) -> Iterator[Target]:
    """A set-up that failed has NaN for each figure, which meets no target."""
    nan = float("nan")
    rows = {(row["network"], row["name"]): row for row in figures["networks"]}
    for network in figures["asked"]:
        failed: dict[str, Any] = defaultdict(lambda: nan, kernel_ms={"": nan}, log=["is not fused"])
        ours, optimized, *peers = (
            rows.get((network, setup.name), failed) for setup in (OURS, CONVERTED, *PEERS)
        )
        fastest = nan if any(peer is failed for peer in peers) else min(p["ms"] for p in peers)
        busy, memory = sum(ours["kernel_ms"].values()), ours["reserved_bytes"]
        unfused = sum("is not fused" in line for line in ours["log"])
        yield Target(f"{network}, speed-up", fastest / ours["ms"], _SPEED_UPS[network], True)
        yield Target(f"{network}, over its GPU time", ours["ms"] / busy, 1.1)
        yield Target(
            f"{network}, memory over optimize's", memory / optimized["reserved_bytes"], 1.15
        )
        yield Target(f"{network}, seconds to start", ours["start_s"], 40)
        yield Target(f"{network}, BatchNorms left unfused", unfused, 0)


def publish(figures: dict[str, Any]) -> None:
    print(
        f"{figures['gpu']}; {figures['versions']}; a tiny ReLU and its backward take the host "
        f"{figures['relu_us']:.0f} µs\n"
    )
    columns = ["ms", "Host, ms", "GPU busy, ms", "Reserved GiB", "Start, s"]
    print_row(["Network", "Set-up", *columns], header=True)
    for row in figures["networks"]:
        busy, reserved = sum(row["kernel_ms"].values()), row["reserved_bytes"] / 2**30
        values = (row["ms"], row["host_ms"], busy, reserved, row["start_s"])
        print_row([row["network"], row["name"], *(f"{value:.1f}" for value in values)])
    print()
    report_targets(list(targets(figures)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("outputs"), help="default: outputs")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=[*NETWORKS])
    parser.add_argument("--no-peers", action="store_true", help="time only snncore")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and torch sees none")
    figures: dict[str, Any] = {
        "gpu": torch.cuda.get_device_name(),
        "versions": versions("torch", "triton", "spikingjelly"),
        "relu_us": network_parts.host_microseconds(),
        "asked": options.networks,
        "networks": [],
    }
    options.output.mkdir(parents=True, exist_ok=True)
    setups = [OURS, CONVERTED, *([] if options.no_peers else PEERS)]
    for start in range(0, len(options.networks), _AT_ONCE):
        networks = options.networks[start : start + _AT_ONCE]
        figures["networks"] += network_rows(networks, setups, tunes_cudnn=True)
        (options.output / "compiled_networks.json").write_text(json.dumps(figures))
    publish(figures)


if __name__ == "__main__":
    main()
