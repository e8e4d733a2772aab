"""The object that `snncore.monitor` returns."""

import contextlib
import functools
import threading
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from snncore import _torch
from snncore.errors import SnnError, check_flag
from snncore.memory.packing import PackedSpikes
from snncore.monitoring import picture, table
from snncore.monitoring.attaching import attached, is_neuron
from snncore.monitoring.firing import FiringTotals, leading_to
from snncore.monitoring.measures import Firing, Settings
from snncore.monitoring.operations import Operations, OperationTotals
from snncore.monitoring.probe import Backward
from snncore.monitoring.sequences import Sequences
from snncore.monitoring.stance import other_compilers_off
from snncore.monitoring.weights import WEIGHTED, with_matrices, with_own_code
from snncore.nn.delays import DelayLinear
from snncore.nn.recurrent import Recurrent
from snncore.runtime.checks import check_module

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COUNTED = (*WEIGHTED, Recurrent, DelayLinear)


def monitor(model: nn.Module, record: bool = False, *, max_sequences: int = 8) -> "Monitor":
    """Measure firing rates and synaptic operations, over the model's calls inside a `with` block.

    Nothing waits for the GPU until a figure is read, and a compiled model keeps its fusions.

    Args:
        model: Any module. Its neurons may be ours, SpikingJelly's or snnTorch's.
        record: Also keep each layer's output, for `spikes` and `plot`.
        max_sequences: The rates are differentiable over this many sequences, of any length. After
            more, the monitor lets go of their graphs, so that a long loop does not fill the memory.

    Returns:
        A `Monitor` to enter. Its figures stay readable after the block, and it prints as a table.

    Example:
        >>> net = nn.Sequential(snncore.IF(), nn.Linear(3, 2))
        >>> with snncore.monitor(net) as m:
        ...     y = net(torch.full((4, 1, 3), 0.5))  # [T, batch, features]
        >>> m.rates["0"].item(), m.operations["1"].dense
        (0.5, 24)
    """
    check_module("model", model)
    check_flag("record", record)
    if not isinstance(max_sequences, int) or isinstance(max_sequences, bool):
        raise TypeError(f"max_sequences must be an int, but got {max_sequences!r:.80}")
    if max_sequences < 0:
        raise ValueError(f"max_sequences must be 0 or more, but got {max_sequences}")
    return Monitor(model, record, max_sequences)


class Monitor:
    """The figures of each layer that has run, by its name in `model.named_modules()`."""

    def __init__(self, model: nn.Module, record: bool, max_sequences: int) -> None:
        self._model, self._record, self._max_sequences = model, record, max_sequences
        self._sequences: Sequences | None = None
        self._firing: dict[str, FiringTotals] = {}
        self._operations: dict[str, OperationTotals] = {}
        self._watched: dict[
            str, nn.Module
        ] = {}  # Linears and convolutions, while the monitor is on.
        self._parametrized: set[str] = set()  # Those of them with a parametrized weight on entry.
        self._left_out: set[str] = set()
        self._undo: contextlib.ExitStack | None = None
        self._has_been_on = False
        self._lock = threading.RLock()

    @_torch.outside_graphs
    def __enter__(self) -> Self:
        if self._undo is not None:
            raise SnnError("this monitor is already on. Make another to nest them.")
        self._context = _context()
        modules = dict(self._model.named_modules())
        inner = {layer.neuron for layer in modules.values() if isinstance(layer, Recurrent)}
        self._watched = {name: m for name, m in modules.items() if isinstance(m, WEIGHTED)}
        self._parametrized = self._now_parametrized()
        self._left_out |= with_own_code(self._watched)
        with contextlib.ExitStack() as undo:
            undo.enter_context(other_compilers_off())
            for name, layer in modules.items():
                fires, is_weighted = is_neuron(layer), isinstance(layer, _COUNTED)
                is_weighted = is_weighted and name not in self._left_out
                if fires and layer not in inner:
                    self._firing.setdefault(name, FiringTotals(name, self._record))
                if is_weighted and name not in self._operations:
                    self._operations[name] = OperationTotals(layer)
                if fires or is_weighted:
                    sink = functools.partial(self._add, name)
                    undo.enter_context(attached(layer, sink, fires and self._record))
            self._undo, self._has_been_on = undo.pop_all(), True
        return self

    @_torch.outside_graphs
    def __exit__(self, *_: object) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()
            self._leave_out_changed()
            self._watched, self._sequences = {}, None

    def _now_parametrized(self) -> set[str]:
        layers = self._watched.items()
        return {name for name, layer in layers if parametrize.is_parametrized(layer, "weight")}

    def _leave_out_changed(self) -> None:
        """Stops counting the layers that have got a forward or a parametrization since entry."""
        self._left_out |= with_own_code(self._watched)
        self._left_out |= self._now_parametrized() - self._parametrized

    def _add(self, name: str, measured: Any, settings: Settings, backward: Backward) -> None:
        if _context() != self._context:
            raise SnnError(
                "a monitor cannot look into a torch.func transform, or a CUDA graph of your own. "
                "Enter it inside the function that is transformed or captured, or call the model "
                "as it is."
            )
        with self._lock:
            if not isinstance(measured, Firing):
                self._operations[name].add(measured)
                return
            if name not in self._firing:  # The neuron of a `Recurrent`, called by itself.
                self._firing[name] = FiringTotals(name, self._record)
            totals = self._firing[name]
            had_graphs = bool(totals.tracked)
            totals.add(measured, settings, backward)
            if len(totals.tracked) > self._max_sequences:
                self._limit_graphs(name, totals)
            elif had_graphs and not totals.tracked:
                self._sequences = None

    def _limit_graphs(self, name: str, totals: FiringTotals) -> None:
        if _torch.is_transformed():  # torch.func would take a rate with no graph for a constant.
            return
        limit, self._sequences = self._max_sequences, self._sequences or Sequences()
        if not limit or self._sequences.count(name, totals.tracked) > limit:
            self._sequences = None
            for each in self._firing.values():
                each.drop_graphs(
                    f"covers more than {limit} sequences, so the monitor has let go of their "
                    "graphs. To train on rates, enter a new monitor for each step. If one step "
                    "has that many, pass a larger max_sequences to snncore.monitor."
                )

    def _fired(self) -> dict[str, FiringTotals]:
        if not self._has_been_on:
            raise SnnError(
                "this monitor has never been on. Write `with snncore.monitor(model) as m:`."
            )
        return {name: totals for name, totals in self._firing.items() if totals.calls}

    @property
    @_torch.outside_graphs
    def rates(self) -> dict[str, Tensor]:
        """The mean output of each layer of neurons, without padding, as a differentiable scalar."""
        parameters = functools.cache(lambda: leading_to(self._model.parameters()))
        with self._lock:
            return {name: totals.rate(parameters) for name, totals in self._fired().items()}

    @property
    @_torch.outside_graphs
    def operations(self) -> dict[str, Operations]:
        """The `Operations` of each Linear, `DelayLinear`, convolution and recurrent weight."""
        self._fired()
        with self._lock:
            self._leave_out_changed()
            counted = (item for item in self._operations.items() if item[0] not in self._left_out)
            return {name: read for name, totals in counted if (read := totals.read())}

    @property
    def spikes(self) -> dict[str, list[PackedSpikes | Tensor]]:
        """The output of each call of each layer of neurons, packed if binary. Needs `record`."""
        if not self._record:
            raise SnnError("this monitor keeps no spikes. Make it with record=True.")
        with self._lock:
            return {name: totals.recorded() for name, totals in self._fired().items()}

    def plot(self) -> "Figure":
        """Return a matplotlib figure of each layer's raster and rate over time. Needs `record`."""
        spikes, fired = self.spikes, self._fired()
        return picture.draw(
            {name: [*zip(spikes[name], fired[name].forms, strict=True)] for name in spikes}
        )

    def __str__(self) -> str:
        if not self._has_been_on:
            return "This monitor has never been on."
        with torch.no_grad():
            rates, operations = self.rates, self.operations
        silent = {name: totals.silent_and_all() for name, totals in self._fired().items()}
        modules = dict(self._model.named_modules())
        measured = {**rates, **operations}
        names = [name for name in {**modules, **measured} if name in measured]
        synapses = with_matrices({name: m for name, m in modules.items() if not is_neuron(m)})
        unseen = {*self._firing, *synapses} - {*names} - self._left_out
        missed = [name for name in modules if name in unseen]
        left_out = [name for name in modules if name in self._left_out]
        return table.write(names, rates, silent, operations, missed, left_out)


def _context() -> tuple[bool, bool]:
    """Returns whether torch.func or a CUDA capture is on. Their tensors mean nothing outside."""
    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return bool(_torch.in_functorch_transform()), is_captured
