"""Writes a monitor's figures as a table."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from snncore.monitoring.operations import Operations

# A float32 sum, and a product with its sum, at 45 nm (Horowitz, ISSCC 2014).
_ACCUMULATE_PJ, _MULTIPLY_ACCUMULATE_PJ = 0.9, 4.6
_UNITS = ("pJ", "nJ", "uJ", "mJ", "J")
_HEADER = ("Layer", "Rate", "Silent", "Accumulates", "Multiply-accumulates", "Dense", "Energy")


def write(
    names: Sequence[str],
    rates: Mapping[str, Tensor],
    silent: Mapping[str, tuple[int, int]],
    operations: Mapping[str, Operations],
    missed: Sequence[str],
    left_out: Sequence[str],
) -> str:
    rows = [_HEADER]
    for name in names:
        firing = ("", "")
        if name in rates:
            firing = (f"{float(rates[name]):.4f}", "{} of {}".format(*silent[name]))
        rows.append((_listed([name]), *firing, *_cells(operations.get(name))))
    total = Operations(*map(sum, zip(Operations(0, 0, 0), *operations.values(), strict=True)))
    rows.append(("Total", "", "", *_cells(total)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    ]
    lines.append(
        f"Energy is an estimate for the calls of these layers: {_ACCUMULATE_PJ} pJ an accumulate "
        f"and {_MULTIPLY_ACCUMULATE_PJ} pJ a multiply-accumulate (float32, 45 nm)."
    )
    if missed:
        lines.append(f"Not called, or not counted: {_listed(missed)}.")
    if left_out:
        lines.append(
            "Not counted, since their own code may change the weight or the input: "
            f"{_listed(left_out)}. Change a weight with torch.nn.utils.parametrize, before the "
            "monitor is entered, and an input in a layer of its own."
        )
    return "\n".join(lines)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(name or "(the model)" for name in names)


def _cells(counts: Operations | None) -> tuple[str, str, str, str]:
    if counts is None:
        return "", "", "", ""
    energy = (
        counts.accumulates * _ACCUMULATE_PJ + counts.multiply_accumulates * _MULTIPLY_ACCUMULATE_PJ
    )
    power = sum(energy >= 1000**each for each in range(1, len(_UNITS)))
    accumulates, products, dense = (f"{count:,}" for count in counts)
    return accumulates, products, dense, f"{energy / 1000**power:.2f} {_UNITS[power]}"
