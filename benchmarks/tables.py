"""How the benchmarks print."""

from collections.abc import Iterable
from importlib import metadata


def versions(*distributions: str) -> str:
    return ", ".join(f"{name} {metadata.version(name)}" for name in distributions)


def print_row(cells: Iterable[str], *, header: bool = False) -> None:
    cells = list(cells)
    print(f"| {' | '.join(cells)} |" + ("\n|" + "---|" * len(cells)) * header, flush=True)


def finish(missed: list[str]) -> None:
    if missed:
        raise SystemExit("\n".join(["\nMissed:", *missed]))
    print("\nEvery target is met.")
