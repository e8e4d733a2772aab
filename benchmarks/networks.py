"""Measures networks under `optimize` beside their peers, and then their parts, in one run on a GPU.

It saves the figures as JSON, with each kernel's time, and exits with 1 on a missed target.
"""

import argparse
import contextlib
import json
import multiprocessing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import network_parts
import network_worker
import torch
from network_worker import CONVERTED, DEVICE, OPTIMIZED, PEERS, PLAIN, Setup
from tables import finish, print_row, versions
from targets import Target

from snncore.tools import measuring

# The speed-up over the eager peer and over the compiled one, and the share of the first's memory.
_LIMITS = {"SEW-ResNet-18": (1.4, 1.2, 1 / 3), "Spikformer": (1.7, 1.0, 0.4)}


def network_rows(
    networks: Iterable[str], setups: list[Setup], tunes_cudnn: bool = False
) -> Iterator[dict[str, Any]]:
    context, workers = multiprocessing.get_context("spawn"), []
    for network in networks:
        for setup in setups:
            ours, theirs = context.Pipe()
            process = context.Process(
                target=network_worker.main, args=(network, setup, tunes_cudnn, theirs)
            )
            process.start()
            theirs.close()
            workers.append((network, setup, process, ours))
    # One that has failed has printed its error, and its targets are missed.
    for *_, pipe in sorted(workers, key=lambda worker: not worker[1].compiled):
        with contextlib.suppress(EOFError, OSError):
            pipe.send("warm up")
            pipe.recv()
    for *_, pipe in workers:
        pipe.poll(None)
    for network, setup, process, pipe in workers:
        with contextlib.suppress(EOFError, OSError):
            pipe.recv()
            pipe.send("go")
            yield {"network": network, "name": setup.name, **pipe.recv()}
        process.kill()
        process.join()


def targets(figures: dict[str, Any]) -> Iterator[Target]:
    rows = {(row["network"], row["name"]): row for row in figures["networks"]}
    failed = dict.fromkeys(("ms", "peak_bytes"), float("nan"))
    for network, (over_eager, over_compiled, share) in _LIMITS.items() if figures["peers"] else ():
        ours, *peers = (rows.get((network, setup.name), failed) for setup in (OPTIMIZED, *PEERS))
        if any(
            peer.get("parameters", ours.get("parameters")) != ours.get("parameters")
            for peer in peers
        ):
            yield Target(f"{network} has the peer's parameters", 0, 1, is_minimum=True)
        *eager, compiled = peers
        fastest, smallest = (min(peer[key] for peer in eager) for key in ("ms", "peak_bytes"))
        yield Target(f"{network}, speed-up over eager", fastest / ours["ms"], over_eager, True)
        yield Target(
            f"{network}, speed-up over compiled", compiled["ms"] / ours["ms"], over_compiled, True
        )
        yield Target(f"{network}, share of eager's memory", ours["peak_bytes"] / smallest, share)
    if figures["peers"]:
        ours, converted = (
            rows.get(("SEW-ResNet-18", s.name), failed) for s in (OPTIMIZED, CONVERTED)
        )
        for key, what in (("ms", "time"), ("peak_bytes", "memory")):
            yield Target(
                f"SEW-ResNet-18 converted, {what} over ours", converted[key] / ours[key], 1.1
            )
    for part in (part for part in figures["parts"] if part["limit"]):
        yield Target(
            f"{part['name']}, over the floor", part["us"] / _floor(figures, part), part["limit"]
        )


def _floor(figures: dict[str, Any], part: dict[str, Any]) -> float:
    return float(part["bytes"] / figures["copy_bytes_per_us"])


def report_targets(found: list[Target]) -> None:
    print_row(["Target", "Limit", "Measured"], header=True)
    for target in found:
        print_row([target.what, f"{target.limit:.3g}", f"{target.measured:.3g}"])
    finish([target.what for target in found if not target.is_met])


def publish(figures: dict[str, Any]) -> None:
    print(
        f"{figures['gpu']}; {figures['versions']}; copy {figures['copy_bytes_per_us'] / 1e6:.2f} "
        f"TB/s; a tiny ReLU and its backward take the host {figures['relu_us']:.0f} µs\n"
    )
    print_row(["Network", "Set-up", "ms", "Host, ms", "GPU busy, ms", "Peak GiB"], header=True)
    for row in figures["networks"]:
        times = (f"{ms:.1f}" for ms in (row["ms"], row["host_ms"], sum(row["kernel_ms"].values())))
        print_row([row["network"], row["name"], *times, f"{row['peak_bytes'] / 2**30:.2f}"])
        if "replay_ms" in row:
            print_row(
                [
                    row["network"],
                    "the same, from a CUDA graph",
                    f"{row['replay_ms']:.1f}",
                    *[""] * 3,
                ]
            )
    print()
    print_row(["Work", "µs", "Floor, µs", "Over the floor"], header=True)
    for part in figures["parts"]:
        floor = _floor(figures, part)
        print_row([part["name"], f"{part['us']:.0f}", f"{floor:.0f}", f"{part['us'] / floor:.2f}"])
    print()
    report_targets(list(targets(figures)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("outputs"), help="default: outputs")
    parser.add_argument("--no-peers", action="store_true", help="time only snncore")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and torch sees none")
    setups = [OPTIMIZED, PLAIN] if options.no_peers else [OPTIMIZED, CONVERTED, PLAIN, *PEERS]
    figures: dict[str, Any] = {
        "gpu": torch.cuda.get_device_name(),
        "versions": versions("torch", "triton", "spikingjelly"),
        "peers": not options.no_peers,
        "networks": list(network_rows(_LIMITS, setups)),
    }
    options.output.mkdir(parents=True, exist_ok=True)
    saved = options.output / "networks.json"
    saved.write_text(json.dumps(figures))
    figures["copy_bytes_per_us"] = measuring.copy_bytes_per_ms(DEVICE) / 1000
    figures["relu_us"] = network_parts.host_microseconds()
    figures["parts"] = network_parts.measure()
    saved.write_text(json.dumps(figures))
    publish(figures)


if __name__ == "__main__":
    main()
