"""Runs parts of the benchmark, saves their figures, and prints each target beside its figure.

It exits with 1 if a job fails or a target is missed. page.py publishes the saved figures.
"""

import argparse
import contextlib
import fnmatch
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import baseline
import pool
import profiles
import results
import torch
from part import RATIOS, Figures, Job, Part, Ratio, Row
from parts import PARTS
from tables import finish, table


def _matches(name: str, patterns: Sequence[str] | None) -> bool:
    """Only `*` is special, since the names of cases have brackets."""
    return not patterns or any(fnmatch.fnmatchcase(name, p.replace("[", "[[]")) for p in patterns)


def chosen_jobs(part: Part, options: argparse.Namespace) -> Iterator[Job]:
    cases = options.cases or ([*map(str, part.smoke_cases)] if options.smoke else None)
    for job in part.jobs:
        if not (_matches(job.case, cases) and _matches(job.contender, options.contenders)):
            continue
        if (job.is_peer and options.no_peers) or (job.needs_gpu and options.smoke):
            continue
        if options.smoke:  # One process is quicker to start.
            job = job._replace(process="", environment={})
        yield job
        if options.baseline and job.has_baseline:
            process = job.process + ("" if part.baseline_shares_process else baseline.SUFFIX)
            name = job.contender + baseline.SUFFIX
            yield job._replace(contender=name, process=process, is_baseline=True)


def measure(name: str, part: Part, options: argparse.Namespace) -> Figures:
    device = torch.device("cuda", 0) if _uses_gpu(part, options) else torch.device("cpu")
    run = results.describe_machine(device, part.packages)
    run |= {"is_smoke": True} if options.smoke else {}
    print(f"\n## {name}\n\n{run}", flush=True)
    figures = Figures({}, run.get("gpu", {}).get("copy_bytes_per_us", math.nan))
    if options.resume:
        figures.rows.update(_finished(results.load(options.output).get(name, run), run, part))
        part = part._replace(jobs=[job for job in part.jobs if job.case not in figures.rows])
    for job, row in pool.measure(part, device, options.smoke) if part.jobs else ():
        figures.rows.setdefault(job.case, {})[job.contender] = row
        for ratio in _measured_ratios(part, figures):
            rows = figures.rows.setdefault(str(ratio.case), {})
            rows.setdefault(RATIOS, {})[ratio.name] = ratio.value
        results.save(options.output, {name: run | {"figures": results.published(figures.rows)}})
        if options.details:
            results.save(options.details, {name: run | {"figures": figures.rows}})
        if options.profiles:
            options.profiles.write_text(profiles.as_text(figures), encoding="utf-8")
    return figures


def _finished(saved: results.Run, run: results.Run, part: Part) -> dict[str, dict[str, Row]]:
    """Gives the saved cases, but for those in which one of the part's jobs has to run again."""

    def setup(run: results.Run) -> tuple[object, ...]:
        return run["versions"], run.get("gpu", {}).get("name"), run.get("is_smoke")

    if setup(saved) != setup(run):
        raise SystemExit("The saved figures are of other versions or another GPU. Drop --resume.")
    rows = saved.get("figures", {})
    needs_profile = part.overlaps and "gpu" in run  # A time limit can fall between the two.

    def is_finished(job: Job) -> bool:
        row = rows.get(job.case, {}).get(job.contender, {})
        return "us" in row and ("gpu_us" in row or not needs_profile)

    unfinished = {job.case for job in part.jobs if not is_finished(job)}
    return {case: rows[case] for case in rows if case not in unfinished}


def _uses_gpu(part: Part, options: argparse.Namespace) -> bool:
    return part.device == "cuda" and not options.smoke


def _measured_ratios(part: Part, figures: Figures) -> list[Ratio]:
    return [each for each in part.ratios(figures) if not math.isnan(each.value)]


def _print_rows(rows: dict[tuple[str, str], Row]) -> None:
    def cell(value: float) -> str:
        return "-" if math.isnan(value) else f"{value:.0f}" if value >= 1000 else f"{value:.4g}"

    pairs = (pair for row in rows.values() for pair in row.items())
    if fields := [*{k: 0 for k, v in pairs if isinstance(v, int | float) and not math.isnan(v)}]:
        lines = ([*key, *(cell(row.get(f, math.nan)) for f in fields)] for key, row in rows.items())
        print("\n" + table(["Case", "Contender", *fields], lines))


def _over_baseline(ours: Row, theirs: Row) -> Row:
    """The time's ratio is the median over the rounds, between the quartiles that follow it."""
    found = {}
    if "rounds" in ours and "rounds" in theirs:
        ratios = [a / b for a, b in zip(ours["rounds"], theirs["rounds"], strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        found = {"us": middle, "from": low, "to": high}
    shared = (key for key in ours if isinstance(theirs.get(key), float) and theirs[key])
    return found | {key: ours[key] / theirs[key] for key in shared if key != "us"}


def report(part: Part, figures: Figures, has_targets: bool = True) -> list[str]:
    """Prints the figures, and returns what failed or was missed."""
    rows = {(c, n): row for c in figures.rows for n, row in figures.rows[c].items() if n != RATIOS}
    _print_rows(rows)
    _print_rows(
        {
            (case, f"{name} over the baseline"): _over_baseline(row, theirs)
            for (case, name), row in rows.items()
            if (theirs := rows.get((case, name + baseline.SUFFIX)))
        }
    )
    missed = [
        f"{c}, {n}: failed {row['failed']}" for (c, n), row in rows.items() if "failed" in row
    ]
    lines = []
    for case, name, value, least, most in _measured_ratios(part, figures):
        limits = {"at least": least, "at most": most}
        target = ", ".join(f"{w} {limit:g}" for w, limit in limits.items() if math.isfinite(limit))
        is_missed = has_targets and not least <= value <= most
        verdict = target * has_targets + ": MISSED" * is_missed
        lines.append([str(case), name, f"{value:.3g}", verdict])
        missed += [f"{case}, {name}: {value:.3g}, for a target of {target}"] * is_missed
    print("\n" + table(["Case", "Figure", "Measured", "Target"], lines), flush=True)
    return missed


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "parts", nargs="+", choices=[*PARTS, "all"], metavar="PART", help=f"{', '.join(PARTS)}, all"
    )
    add("--cases", nargs="+", metavar="NAME", help="only these cases; * matches any text")
    add("--contenders", nargs="+", metavar="NAME", help="only these contenders; * matches any text")
    add("--no-peers", action="store_true", help="leave the other libraries out")
    add("--list", action="store_true", help="print the cases and contenders, and run nothing")
    add("--baseline", type=Path, metavar="FOLDER", help="also time that checkout, by turns")
    add("--rounds", type=int, help="how often each contender is timed")
    add("--smoke", action="store_true", help="try the code on tiny inputs, on the CPU")
    add("--output", type=Path, default="outputs/results.json", help="default: %(default)s")
    add("--details", type=Path, metavar="FILE", help="save each round, kernel and baseline figure")
    add("--profiles", type=Path, metavar="FILE", help="write the longest kernels and logs as text")
    add("--resume", action="store_true", help="keep the cases that --output has, and run the rest")
    add("--patience", type=float, metavar="SECONDS", help="for a job to compile")
    add("--limit", type=float, metavar="SECONDS", help="for a part; jobs that are not done fail")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = (parser := _parser()).parse_args(arguments)
    if options.baseline and not (options.baseline / "snncore" / "__init__.py").exists():
        parser.error(f"{options.baseline} is no checkout of snncore. Try `git worktree add`.")
    if options.rounds is not None and options.rounds < 2:
        parser.error("--rounds must be at least 2")
    parts = {}
    for name in PARTS if "all" in options.parts else options.parts:
        part = PARTS[name]
        rounds = options.rounds or (2 if options.smoke else part.rounds)
        if options.smoke:  # A part's own limits are for the machine that it is meant for.
            part = part._replace(patience=300, limit=math.inf)
        patience, limit = options.patience or part.patience, options.limit or part.limit
        if jobs := list(chosen_jobs(part, options)):
            parts[name] = part._replace(jobs=jobs, rounds=rounds, patience=patience, limit=limit)
    if not parts:
        parser.error("no case and contender match. --list, with neither option, shows them all.")
    if options.list:
        for name, part in parts.items():
            cases = {
                job.case: [j.contender for j in part.jobs if j.case == job.case]
                for job in part.jobs
            }
            print(table([name, "Contenders"], ([c, "; ".join(cases[c])] for c in cases)) + "\n")
        return
    if any(_uses_gpu(part, options) for part in parts.values()) and not torch.cuda.is_available():
        parser.error(
            "torch sees no GPU. Only `examples`, the parts whose names end in `cpu`, and --smoke "
            "need none."
        )
    missed = []
    with baseline.importable(options.baseline) if options.baseline else contextlib.nullcontext():
        for name, part in parts.items():
            missed += report(part, measure(name, part, options), has_targets=not options.smoke)
    finish(missed)


if __name__ == "__main__":
    main()
