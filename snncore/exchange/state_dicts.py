"""Puts the constants that an imported network holds as numbers into its state dict, and back.

They form one table, with a row of kind and value for each constant and start of each neuron.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snncore import _torch
from snncore.nn.neuron import Neuron
from snncore.nn.state import INITIAL_PREFIX
from snncore.runtime.values import is_number

_TABLE = "_extra_state"  # torch's key for what `get_extra_state` returns.
# A tensor has a key of its own in the state dict.
_ELSEWHERE, _NUMBER, _NONE = range(3)


class _Constant(NamedTuple):
    key: str  # That of its tensor in the network's state dict.
    neuron: Neuron
    name: str
    value: Any

    def assign(self, value: Tensor | float | None) -> None:
        if (state := self.name.removeprefix(INITIAL_PREFIX)) == self.name:
            self.neuron.params[self.name] = value
        elif value is not None:
            _torch.own_buffers(self.neuron).pop(self.name, None)
            self.neuron._set_initial(state, value)
            self.neuron._drop_templates()


def _constants(network: nn.Module) -> Iterator[_Constant]:
    for path, layer in network.named_modules():
        if isinstance(layer, Neuron):
            starts = {INITIAL_PREFIX + state: v for state, v in layer._initial_state().items()}
            for name, value in {**layer.params, **starts}.items():
                if name not in ("surrogate", "detach_reset"):
                    yield _Constant(f"{path}.{name}", layer, name, value)


def table_of(network: nn.Module) -> Tensor:
    """Returns the table of the network's constants."""
    rows = [
        (_NUMBER, value) if is_number(value) else (_NONE if value is None else _ELSEWHERE, 0)
        for *_, value in _constants(network)
    ]
    return torch.tensor(rows, dtype=torch.float64, device="cpu").view(-1, 2)


def load_table(network: nn.Module, table: Tensor) -> None:
    """Assigns the table's values. A learned constant stays, and torch reports its key missing."""
    constants = [*_constants(network)]
    if table.shape != (len(constants), 2):
        raise ValueError(
            "this state dict is of a network with other neurons. Load it into one from a graph "
            "with the same nodes."
        )
    for constant, (kind, number) in zip(constants, table.tolist(), strict=True):
        if round(kind) != _ELSEWHERE and not isinstance(constant.value, nn.Parameter):
            constant.assign(number if round(kind) == _NUMBER else None)


def make_room(network: nn.Module, saved: dict[str, Any], prefix: str) -> None:
    """Gives the network a buffer for each constant that is a tensor only in `saved`."""
    for constant in [*_constants(network)]:
        given = saved.get(prefix + constant.key)
        if isinstance(given, Tensor) and not isinstance(constant.value, Tensor):
            like = next(itertools.chain(network.parameters(), network.buffers()), given)
            constant.assign(given.detach().to(like.device, copy=True))


def upgrade(network: nn.Module, saved: dict[str, Any], prefix: str, resting: Sequence[str]) -> None:
    """Adds a table to a dict of format 1, in which the `resting` layers started at 0.

    Its other numbers were those of the graph. A dict that lacks more is left for torch to report,
    since one that a user has filtered also has no version.
    """
    table, left_out = table_of(network), {_TABLE}
    for row, (key, _, name, _) in zip(table, _constants(network), strict=True):
        if prefix + key in saved:
            row[0] = _ELSEWHERE
        elif name == INITIAL_PREFIX + "v" and key.partition(".")[0] in resting:
            row[0], row[1] = _NUMBER, 0
            left_out.add(key)
    if all(prefix + key in saved for key in network.state_dict().keys() - left_out):
        saved.setdefault(prefix + _TABLE, table)
