"""Lets threads take turns with something scarce, such as cores or memory."""

import contextlib
import itertools
import threading
from collections.abc import Iterator


class Share:
    def __init__(self, total: float) -> None:
        self._total, self._tickets = total, itertools.count()
        self._held: dict[tuple[int, int], float] = {}
        self._waiting: set[tuple[int, int]] = set()
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def hold(self, rank: int, amount: float = 1) -> Iterator[None]:
        """Waits for that amount, behind each lower rank. More than the total waits for all."""

        def is_due() -> bool:
            taken = sum(self._held.values())
            return ticket == min(self._waiting) and (not taken or taken + amount <= self._total)

        with self._changed:
            self._waiting.add(ticket := (rank, next(self._tickets)))
            self._changed.wait_for(is_due)
            self._waiting.remove(ticket)
            self._held[ticket] = amount
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                del self._held[ticket]
                self._changed.notify_all()
