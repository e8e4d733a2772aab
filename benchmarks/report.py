"""Prints the tables for the JSON that gpu.py wrote, and draws its plots beside it."""

import argparse
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import workloads
from contenders import AUTO, BACKENDS, COMPILED, PEERS, RELU
from figures import Figures
from matplotlib.figure import Figure
from tables import finish, print_row
from targets import targets
from workloads import Case, shape_name

_Columns = Mapping[str, Callable[[Case], float]]


def _label(case: Case) -> str:
    neuron = "" if case.neuron == "LIF" else case.neuron
    work = "" if case.is_training else "inference"
    return " ".join(filter(None, (neuron, shape_name(case.shape), case.dtype, case.variant, work)))


def _table(title: str, cases: Sequence[Case], columns: _Columns) -> None:
    """A column's name may end with its format, after a colon."""
    shown = {n: f for n, f in columns.items() if not all(math.isnan(f(case)) for case in cases)}
    print(f"\n### {title}\n")
    print_row(["", *(name.partition(":")[0] for name in shown)], header=True)
    for case in cases:
        values = ((name.partition(":")[2] or ".0f", get(case)) for name, get in shown.items())
        print_row([_label(case), *("-" if math.isnan(v) else format(v, f) for f, v in values)])


def print_tables(figures: Figures) -> None:
    def of(name: str, field: str = "us", unit: float = 1) -> Callable[[Case], float]:
        return lambda case: figures.get(name, case, field) / unit

    def per_element(field: str) -> Callable[[Case], float]:
        return lambda case: figures.get(AUTO, case, field) / math.prod(case.shape)

    def over_floor(case: Case) -> float:
        floor = figures.floor(case)
        return figures.get(AUTO, case) / floor if floor > 1 else math.nan

    ours = {"floor": figures.floor, RELU: of(RELU), AUTO: of(AUTO)}
    ours["x floor:.2f"] = over_floor
    compared = ours | {name: of(name) for name in PEERS}
    compared["speed-up:.2f"] = lambda case: figures.fastest_peer(case) / figures.get(AUTO, case)
    memory = {name: of(name, "peak_bytes", 1 << 20) for name in (RELU, AUTO, *PEERS)}
    backends = {name: of(name) for name in BACKENDS}
    backends |= {f"{name}, replayed": of(name, "replay_us") for name in BACKENDS}
    formats = {
        "us": of(AUTO),
        "bytes kept:.2f": per_element("kept_bytes"),
        "peak MiB": memory[AUTO],
        "flipped spikes:.3%": lambda c: figures.get(AUTO, c, "flipped") * bool(c.variant),
        "gradient error:.2%": lambda c: figures.get(AUTO, c, "gradient") * bool(c.variant),
    }
    main, w = [*workloads.TRAINING, workloads.LONG], workloads
    _table("Training, us", [*main, w.SMALL, *w.SHARED], compared)
    replayed = {name: of(name, "replay_us") for name in (AUTO, COMPILED)}
    _table("Training replayed from a CUDA graph, us", [*main, *w.SHARED], replayed)
    _table("Inference, us", w.INFERENCE, compared)
    _table("Peak memory in training, MiB", [*main, *w.SHARED], memory)
    _table("Peak memory in inference, MiB", w.INFERENCE, memory)
    _table("Sweep, us", w.SWEEP, compared)
    _table("Other neurons and layouts, us", [*w.LEARNED, *w.LAYOUTS, w.STEPS], ours)
    _table("Several inputs and lengths, us", w.INPUTS, ours | backends)
    _table("Ten times the size, us", [w.USUAL, *w.TENFOLD], ours)
    _table("Ten times the size, peak MiB", [w.USUAL, *w.TENFOLD], memory)
    _table("Backends in training, us", [*main, w.SMALL, *w.LEARNED], backends)
    over_relu = {f"{name}:.2f": functools.partial(figures.over_relu, name) for name in BACKENDS}
    relu = {f"{RELU}, replayed": of(RELU, "replay_us")}
    _table("16 bits at any T, in times a ReLU's GPU time", w.ANY_LENGTH, relu | over_relu)
    alone = {RELU: of(RELU), AUTO: of(AUTO), **relu, f"{AUTO}, replayed": of(AUTO, "replay_us")}
    _table("Few neurons, us", [w.SMALL, w.STEPS, *w.FEW_NEURONS], alone)
    _table("Backends in inference, us", w.INFERENCE, backends)
    _table("Precision", [w.TRAINING[1], w.INFERENCE[1], *w.PRECISIONS], formats)
    print("\n### Triton's kernels by rule, and at the best of a search, us\n")
    print_row(["", "rule", "best", "its lanes, threads and prefetching"], header=True)
    for row in figures.run["tilings"]:
        print_row([row["name"], f"{row['us']:.0f}", f"{row['best_us']:.0f}", str(row["best"])])
    print("\n### First call, seconds\n")
    print_row(["backend", "T", "cold", "warm"], header=True)
    for call in figures.run["first_calls"]:
        seconds = (f"{call[cache]:.2f}" for cache in ("cold_s", "warm_s"))
        print_row([call["backend"], str(call["steps"]), *seconds])


def plot_sweep(figures: Figures, field: str, unit: float, label: str, path: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, dtype in zip(figure.subplots(1, 2, sharey=True), ("float16", "float32"), strict=True):
        cases = [case for case in workloads.SWEEP if case.dtype == dtype]
        steps = [case.shape[0] for case in cases]
        for name in (AUTO, *PEERS, RELU):
            values = [figures.get(name, case, field) / unit for case in cases]
            style = {AUTO: "ko-", RELU: "k:"}.get(name, ".-")
            if not all(map(math.isnan, values)):
                axes.loglog(steps, values, style, label=name)
        axes.set(title=f"LIF training step, N = 2^20, {dtype}", xlabel="T")
        axes.set_xticks(steps, map(str, steps))
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel(label)
    figure.legend(*figure.axes[1].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=90)


def publish(path: Path) -> None:
    figures = Figures(path)
    run = figures.run
    print(f"{run['gpu']}, {run['versions']}. auto chose {run['auto']}.")
    print(f"A copy moves {run['copy_bytes_per_us'] / 1e6:.2f} TB/s.")
    print_tables(figures)
    plot_sweep(figures, "us", 1, "microseconds", path.with_name("sweep-time.png"))
    plot_sweep(figures, "peak_bytes", 1 << 20, "peak MiB", path.with_name("sweep-memory.png"))
    print()
    missed = []
    for (name, case), row in figures.rows.items():
        if "failed" in row:
            missed.append(f"{name}, {case}: {row['failed']}")
    unmet = [target for target in targets(figures) if not target.is_met]
    finish(missed + [f"{t.what}: {t.measured:.2f}, for a target of {t.limit}" for t in unmet])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, nargs="?", default=Path("outputs/gpu.json"))
    publish(parser.parse_args().json)
