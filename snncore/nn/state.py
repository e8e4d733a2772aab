"""Where a neuron's states start."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from snncore.frontend.signature import check_names
from snncore.nn.carrying import Carrier
from snncore.nn.parameters import ParameterOwner
from snncore.runtime.values import Value, as_operand, check_value

INITIAL_PREFIX = "initial_"


class StateOwner(Carrier, ParameterOwner):
    # A number, a parameter's name, or None for a tensor that is stored under INITIAL_PREFIX.
    _initial: dict[str, float | str | None]

    def _carry(self, states: Sequence[Tensor]) -> None:
        pairs = zip(self._initial, states)  # noqa: B905 - torch 2.8 cannot compile `strict=False`.
        self._carry_named(dict(pairs))

    def _set_initial(self, name: str, start: Value | str) -> None:
        if isinstance(start, str):
            check_names(f"initial[{name!r}]", [start], "parameters", self._param_names)
            self._initial[name] = start
            return
        check_value(f"initial[{name!r}]", start)
        self._initial[name] = None if isinstance(start, Tensor) else float(start)
        if isinstance(start, nn.Parameter):
            self.register_parameter(INITIAL_PREFIX + name, start)
        elif isinstance(start, Tensor):
            self.register_buffer(INITIAL_PREFIX + name, start)

    def _load_from_state_dict(self, saved: Mapping[str, Any], prefix: str, *others: Any) -> None:
        for name, start in self._initial.items():
            found = saved.get(prefix + INITIAL_PREFIX + name)
            if start is not None and isinstance(found, Tensor):
                self._set_initial(name, self._own_copy(found))
        super()._load_from_state_dict(saved, prefix, *others)

    def _initial_source(self, name: str) -> float | str:
        """The number that a state starts from, or the attribute that holds its start."""
        start = self._initial[name]
        return INITIAL_PREFIX + name if start is None else start

    def _initial_state(self) -> dict[str, Value]:
        state = {}
        for name in self._initial:
            start: Any = self._initial_source(name)
            start = self._read_value(start) if isinstance(start, str) else start
            # A parameter that is None, as for a soft reset, gives 0.
            state[name] = 0.0 if start is None else as_operand(f"initial[{name!r}]", start)
        return state
