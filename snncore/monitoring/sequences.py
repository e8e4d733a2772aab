"""Tells the steps of one sequence from calls that have nothing to do with each other.

Autograd cannot say whether anybody else still holds a call's graph. But a step that goes on from
a state shares its graph with the steps just before it, and a new sequence does not.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor

# A node links two calls only if they are this close. All calls share a weight that autocast cached.
_RECENT = 4


class Sequences:
    """Counts sequences. Each graph node is visited once for all layers, and is kept alive."""

    def __init__(self) -> None:
        self._first_seen: dict[Any, int] = {}  # For each node, the number of a layer's call.
        self._calls: Counter[str] = Counter()
        self._sequences: Counter[str] = Counter()

    def count(self, layer: str, results: Sequence[Tensor]) -> int:
        """Returns how many sequences began at that layer. `results` has one for each call."""
        for call in range(self._calls[layer], len(results)):
            shared = self._visit(results[call].grad_fn, call)
            self._sequences[layer] += not any(call - each <= _RECENT for each in shared)
        self._calls[layer] = len(results)
        return self._sequences[layer]

    def _visit(self, root: Any, call: int) -> list[int]:
        """Marks the new nodes behind `root`, and returns the marks of the known ones it meets."""
        shared, new, waiting = [], set(), [root]
        while waiting:
            node = waiting.pop()
            if node is None or node in new:
                continue
            if node in self._first_seen:
                shared.append(self._first_seen[node])
            elif node.next_functions:  # A parameter's node has none, and all calls share it.
                new.add(node)
                waiting += [before for before, _ in node.next_functions]
        self._first_seen.update(dict.fromkeys(new, call))
        return shared
