"""The order of a persistent kernel's parts, on any device."""

import abc

from snncore.backends.contract import RecurrentJob, Series, Spread
from snncore.codegen.source import SourceWriter
from snncore.program.variables import NEURON_INDEX, TIME_INDEX


class RecurrentWriter(SourceWriter):
    """Writes the persistent kernel of a recurrent `job`, on any device. Call `write`.

    The code takes a few samples through all steps. Samples never depend on each other.

    Example:
        >>> sorted(snncore.plugin.RecurrentWriter.__abstractmethods__)  # what a subclass defines
        ['advance', 'begin', 'end', 'frame', 'multiply']
    """

    job: RecurrentJob

    @abc.abstractmethod
    def begin(self) -> None:
        """Find this code's samples, load the constants, and run `setup` and `start`."""

    @abc.abstractmethod
    def advance(self) -> None:
        """Run the pass's step `i`, with its reads and writes, and make `sent` known."""

    @abc.abstractmethod
    def multiply(self) -> None:
        """Set `received` to the matrix times `sent`."""

    @abc.abstractmethod
    def end(self) -> None:
        """Run `finish`, and store the results."""

    def time(self, index: str) -> str:
        """The time of the pass's step `index`."""
        return f"(steps - 1 - {index})" if self.job.plan.backward else index

    def indices(self, sample: str, neuron: str) -> dict[str, str]:
        """The integers that a step with `NOISE` reads, for that sample and neuron at step `i`."""
        found = {
            NEURON_INDEX: f"({sample}) * {self.job.row} + {neuron}",
            TIME_INDEX: self.time("i"),
        }
        return {name: integer for name, integer in found.items() if name in self.job.plan.inputs}

    def as_series(self, spread: Spread) -> Series:
        """The same tensor, with a stride for samples and one for neurons."""
        size = self.job.row
        if spread.length == 1 or spread.repeat > 1:
            return Series(*spread[:3], 0, int(spread.length > 1), 0)
        return Series(*spread[:3], 0, size if spread.length > size else 0, 1)

    def write_body(self) -> None:
        self.size("steps", self.job.steps)
        self.size("batch", self.job.neurons // self.job.row)
        self.begin()
        with self.under(self.loop("i", "steps", reverse=False, unrolled=False)):
            self.advance()
            self.multiply()
        self.end()
