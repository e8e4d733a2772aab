"""Puts the figures of benchmarks/results.json in docs/performance.md and README.md.

It rewrites what stands between `<!-- name -->` and `<!-- end -->`, and leaves the prose alone.
"""

import argparse
import functools
import re
from collections.abc import Sequence
from pathlib import Path

import results
import sweeps
import workloads
from page_tables import TABLES, Table
from part import OURS, RELU
from parts import loops, memory, recurrent
from results import Run
from tables import table

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "docs" / "performance.md", ROOT / "README.md"]
_BLOCK = re.compile(r"^<!-- (?!end)(.+?) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)
_ABSENT = "-"


def cell(
    run: Run, case: object, contender: str = OURS, field: str = "us", per: int = 1, digits: int = 0
) -> str:
    value = run.get("figures", {}).get(str(case), {}).get(contender, {}).get(field)
    return _ABSENT if value is None else f"{value / per:.{digits}f}"


def _table(spec: Table, run: Run) -> str:
    """Leaves out each row and each column that has no figure."""
    rows = {
        label: {name: cell(run, **column | row) for name, column in spec.columns.items()}
        for label, row in spec.rows.items()
    }
    names = [name for name in spec.columns if any(row[name] != _ABSENT for row in rows.values())]
    lines = [[label, *map(row.__getitem__, names)] for label, row in rows.items()]
    lines = [line for line in lines if set(line[1:]) - {_ABSENT}]
    return table([spec.corner, *names], lines) if lines else "No figures are published yet."


def _hardware(run: Run) -> str:
    if "gpu" in run:
        return str(run["gpu"]["name"].removeprefix("NVIDIA ").removesuffix(" HBM3"))
    return f"{run['host']['cpu']}, {run['host']['cores']} cores"


def _source(part: str, run: Run) -> str:
    """Names the command and the machine. The file of results has the other versions."""
    facts = [f"`make bench-{part}`"]
    if run:
        facts += [_hardware(run)]
        facts += [f"host {run['host']['relu_us']} µs"] if "relu_us" in run.get("host", {}) else []
        facts += [f"torch {run['versions']['torch']}"] if "torch" in run["versions"] else []
        facts += [run["date"]]
    return f"*{', '.join(facts)}.*"


def _headlines(runs: dict[str, Run]) -> str:
    large = workloads.TRAINING[2]  # On a smaller one, a slow host would hold the peer back.
    layer = functools.partial(cell, runs["layers"], large)
    network = functools.partial(cell, runs["networks"], "SEW-ResNet-18", digits=1)
    looped = functools.partial(cell, runs["recurrent"], recurrent.CASES[1])
    lines = {
        "layers": f"One LIF layer on `[128, 2^20]` float32 takes **{layer()} µs**. `torch.relu` "
        f"takes {layer(RELU)} µs, and SpikingJelly's Triton kernels take "
        f"{layer('SpikingJelly 2 Triton')} µs",
        "networks": "With [`snncore.compile`](docs/compile.md), a SEW-ResNet-18 step takes "
        f"**{network(per=1000)} ms**. SpikingJelly under `torch.compile` takes "
        f"{network('SpikingJelly Triton', per=1000)} ms",
        "recurrent": f"A recurrent layer of 256 neurons takes **{looped(recurrent.GRAPH)} µs** for "
        f"250 steps of 32 samples. A compiled loop takes {looped(recurrent.LOOP)} µs. Both run in "
        "float32, from a CUDA graph",
    }
    if "loops" in runs:
        lifted = functools.partial(cell, runs["loops"], loops.SNNTORCH[1], per=1000, digits=1)
        line = "An snnTorch model that loops over 100 steps trains on a batch in "
        line += f"**{lifted()} ms** with `snncore.compile`, and in {lifted(loops.PLAIN)} ms without"
        lines = {"loops": line} | lines
    if "memory" in runs:
        peak = functools.partial(cell, runs["memory"], memory.TUNED[0], field="peak_gib", digits=1)
        ours = peak(memory.RECOMPUTE + memory.NO_GRAPH)
        line = (
            f"With [`recompute=True`](docs/memory.md), {memory.TUNED[0]} trains in **{ours} GiB** "
        )
        lines["memory"] = f"{line}of tensors, where SpikingJelly needs {peak(memory.EAGER)} GiB"
    if lacking := [
        part for part, line in lines.items() if re.search(f"{_ABSENT} ([µm]s|GiB)", line)
    ]:
        raise SystemExit(f"README.md needs more figures of {lacking[0]}. Run all of that part.")
    return "\n".join(f"- {line} ({_hardware(runs[part])})." for part, line in lines.items())


def filled(text: str, runs: dict[str, Run]) -> str:
    """Of a part's tables that follow one another, the first gets the line with their source."""
    last_part = None

    def block(match: re.Match[str]) -> str:
        nonlocal last_part
        if (name := match[1]) == "headlines":
            body = _headlines(runs)
        else:
            spec = TABLES[name]
            body = _table(spec, run := runs.get(spec.part, {}))
            body += f"\n\n{_source(spec.part, run)}" * (spec.part != last_part)
            last_part = spec.part
        return f"<!-- {name} -->\n\n{body}\n\n<!-- end -->"

    return _BLOCK.sub(block, text)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files", nargs="*", type=Path, help="outputs of run.py, whose parts replace the published"
    )
    added: dict[str, Run] = {}
    for path in parser.parse_args(arguments).files:
        if not (found := results.load(path)):
            parser.error(f"{path} has no results. Name a file that run.py has written.")
        if tried := [part for part, run in found.items() if run.get("is_smoke")]:
            parser.error(f"{path} has {tried[0]} from a smoke run. Measure it without --smoke.")
        added |= found
    runs = results.load(results.PUBLISHED) | added
    texts = {page: filled(page.read_text(encoding="utf-8"), runs) for page in PAGES}
    results.save(results.PUBLISHED, added)
    for page, text in texts.items():
        page.write_text(text, encoding="utf-8")
    if "layers" in added:
        sweeps.draw(added["layers"], ROOT / "docs")


if __name__ == "__main__":
    main()
