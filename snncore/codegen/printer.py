"""Prints a plan's statements in a target language, from a table of templates."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from snncore.program.plan import Block, Statement

# What C and Python spell alike.
_COMMON = {
    "copy": "{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "word_add": "{0} + {1}",
    "word_mul": "{0} * {1}",
    "word_and": "{0} & {1}",
    "xor": "{0} ^ {1}",
    "shift_right": "{0} >> {1}",
}


@dataclass(frozen=True)
class Printer:
    """Prints a plan's statements in a target language.

    Attributes:
        templates: A format string for each operation that C and Python spell differently. Its
            arguments are always plain names, except for the number of a "word".
        constant: Spells a number.
        fast: Approximate forms, used only for statements that need not be exact. If it has "fma"
            and "fnma", for `{2} + {0} * {1}` and `{2} - {0} * {1}`, such sums are contracted.
        assignment: The format of a line, from its target and its expression.

    Example:
        >>> printer = snncore.plugin.Printer({"exp": "expf({0})"}, repr, assignment="{0} = {1};")
        >>> printer.lines((snncore.plugin.Statement("y", "exp", ("x",)),))
        ['y = expf(x);']
    """

    templates: Mapping[str, str]
    constant: Callable[[float], str]
    fast: Mapping[str, str] = field(default_factory=dict)
    assignment: str = "{0} = {1}"

    def lines(self, block: Block, spell: Callable[[str], str] = str) -> list[str]:
        """Print a block. `spell` gives the text for a variable's name, such as `name[lane]`."""
        return [
            self.assignment.format(spell(line.target), self._expression(line, spell))
            for line in (_contract(block) if "fnma" in self.fast else block)
        ]

    def _expression(self, statement: Statement, spell: Callable[[str], str]) -> str:
        op = statement.op
        if op == "const":
            return self.constant(statement.value)
        if op == "word":
            return self.templates[op].format(int(statement.value))
        approximation = None if statement.exact else self.fast.get(op)
        return (approximation or self.templates.get(op) or _COMMON[op]).format(
            *map(spell, statement.args)
        )


def _contract(block: Block) -> Iterator[Statement]:
    """Turns inexact sums of products into fma or fnma. The compiler removes unused products."""
    products: dict[str, tuple[bool, tuple[str, ...]]] = {}  # Whether it is negated, and factors.
    for line in block:
        if line.op == "mul":
            products[line.target] = False, line.args
        elif line.op == "neg" and line.args[0] in products:
            is_negated, factors = products[line.args[0]]
            products[line.target] = not is_negated, factors
        elif line.op in ("add", "sub") and not line.exact:
            swap = line.op == "add" and line.args[1] not in products
            other, product = line.args[::-1] if swap else line.args
            if product in products:
                is_negated, factors = products[product]
                op = "fma" if is_negated == (line.op == "sub") else "fnma"
                line = line._replace(op=op, args=(*factors, other))
        yield line
