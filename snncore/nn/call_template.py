"""What a layer's calls share until something is assigned to it.

Splitting the parameters and finding their program cost more than a kernel's launch.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from snncore.frontend import binding
from snncore.nn.parameters import ParameterOwner
from snncore.program.trace import Step
from snncore.runtime.call import Options, TracedStep
from snncore.runtime.spike import Surrogate
from snncore.runtime.values import Value


class CallTemplate:
    """It holds none of the layer's tensors, which torch swaps without an assignment.

    In their place it has their names, and reads them for each call.
    """

    def __init__(
        self,
        function: Step,
        step: TracedStep,
        options: Options,
        params: Iterable[Any],
        states: Sequence[Value | str],
        values: Sequence[Value | str],
    ) -> None:
        """`params` is as the user gave it, and `values` has its run-time values."""
        self.step, self.options = step, options
        self._states, self._values = tuple(states), tuple(values)
        self._names_tensors = any(isinstance(value, str) for value in (*states, *values))
        self._revisions = [
            (surrogate, surrogate._mark_revision()) for surrogate in _surrogates(params)
        ]
        captured = binding.captured_values(function)
        self._read_captured = (
            functools.partial(captured.read, function) if captured.exist() else None
        )
        self._captured = captured.read(function)

    def read(self, layer: ParameterOwner) -> tuple[Sequence[Value], Sequence[Value]] | None:
        """The initial states and the run-time parameters, or None if the template is stale."""
        for surrogate, revision in self._revisions:
            if surrogate._revision is not revision:
                return None
        if self._read_captured and self._read_captured() != self._captured:
            return None
        found: tuple[Any, Any] = self._states, self._values
        if self._names_tensors:
            states, values = (
                [layer._read_value(v) if isinstance(v, str) else v for v in group]
                for group in found
            )
            # torch.func.functional_call can leave None where a tensor was.
            is_whole = all(isinstance(value, (Tensor, float)) for value in (*states, *values))
            return (states, values) if is_whole else None
        return found


def _surrogates(values: Iterable[Any]) -> Iterator[Surrogate]:
    for value in values:
        if isinstance(value, Surrogate):
            yield value
            yield from _surrogates(value._attributes().values())
