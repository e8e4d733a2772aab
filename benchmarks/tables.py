"""Markdown tables, for the terminal and for the manual."""

from collections.abc import Iterable, Sequence


def _line(cells: Iterable[str], header: bool = False) -> str:
    cells = list(cells)
    return f"| {' | '.join(cells)} |" + ("\n|" + "---|" * len(cells)) * header


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join([_line(headings, header=True), *map(_line, rows)])


def print_row(cells: Iterable[str], *, header: bool = False) -> None:
    print(_line(cells, header), flush=True)


def finish(missed: list[str]) -> None:
    if missed:
        raise SystemExit("\n".join(["\nMissed:", *missed]))
    print("\nNothing failed, and no target was missed.")
