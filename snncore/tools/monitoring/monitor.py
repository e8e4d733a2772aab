"""The object that `snncore.monitor` returns."""

import contextlib
import functools
import threading
import warnings
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from snncore import _torch
from snncore.errors import SnnError
from snncore.memory.packing import PackedSpikes
from snncore.nn.recurrent import Recurrent
from snncore.runtime.checks import check_module
from snncore.runtime.monitoring.measures import Firing, Settings
from snncore.runtime.monitoring.probe import Backward
from snncore.runtime.monitoring.stance import other_compilers_off
from snncore.tools.monitoring import picture, table
from snncore.tools.monitoring.attaching import WEIGHTED, attached, is_neuron
from snncore.tools.monitoring.firing import FiringTotals
from snncore.tools.monitoring.operations import Operations, OperationTotals

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def monitor(model: nn.Module, record: bool = False) -> "Monitor":
    """Measure firing rates and synaptic operations, over the model's calls inside a `with` block.

    With `record`, it also keeps each layer's output. Nothing waits for the GPU until a figure is
    read, and `optimize` and `compile` keep their fusions.
    """
    check_module("model", model)
    if not isinstance(record, bool):
        raise TypeError(f"record must be True or False, but got {record!r:.80}")
    return Monitor(model, record)


class Monitor:
    """Its mappings have the layers that have run, by their names in `model.named_modules()`."""

    def __init__(self, model: nn.Module, record: bool) -> None:
        self._model, self._record = model, record
        self._firing: dict[str, FiringTotals | None] = {}
        self._operations: dict[str, OperationTotals] = {}
        self._undo: contextlib.ExitStack | None = None
        self._has_been_on = self._has_warned = False
        self._lock = threading.RLock()

    @_torch.outside_graphs
    def __enter__(self) -> Self:
        if self._undo is not None:
            raise SnnError("this monitor is already on. Make another to nest them.")
        self._context, self._has_gradients = _context(), torch.is_grad_enabled()
        modules = dict(self._model.named_modules())
        inner = {layer.neuron for layer in modules.values() if isinstance(layer, Recurrent)}
        with contextlib.ExitStack() as undo:
            undo.enter_context(other_compilers_off())
            for name, layer in modules.items():
                fires, is_weighted = is_neuron(layer), isinstance(layer, (*WEIGHTED, Recurrent))
                if fires and layer not in inner:
                    self._firing.setdefault(name, None)
                if is_weighted and name not in self._operations:
                    self._operations[name] = OperationTotals(name, layer)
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
            totals = self._firing[name] = self._firing.get(name) or FiringTotals(name, self._record)
            totals.add(measured, settings, backward)
        if self._has_gradients and not self._has_warned and _torch.in_function_forward():
            self._has_warned = True
            warnings.warn(
                f"the rate of {name!r} has no gradient, since it runs in a reentrant checkpoint or "
                "an autograd.Function. To train on it, pass use_reentrant=False.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _fired(self) -> dict[str, FiringTotals]:
        if not self._has_been_on:
            raise SnnError(
                "this monitor has never been on. Write `with snncore.monitor(model) as m:`."
            )
        return {name: totals for name, totals in self._firing.items() if totals}

    @property
    @_torch.outside_graphs
    def rates(self) -> dict[str, Tensor]:
        """Each layer of neurons' mean output, less any padding, as a differentiable scalar."""
        with self._lock:
            return {name: totals.rate() for name, totals in self._fired().items()}

    @property
    @_torch.outside_graphs
    def operations(self) -> dict[str, Operations]:
        """The `accumulates`, `multiply_accumulates` and `dense` operations of each weight."""
        self._fired()
        with self._lock:
            return {name: read for name, each in self._operations.items() if (read := each.read())}

    @property
    def spikes(self) -> dict[str, list[PackedSpikes | Tensor]]:
        """The output of each call of each layer of neurons. A binary one is packed."""
        if not self._record:
            raise SnnError("this monitor keeps no spikes. Make it with record=True.")
        with self._lock:
            return {name: totals.recorded() for name, totals in self._fired().items()}

    def plot(self) -> "Figure":
        """A matplotlib figure with each layer's raster, and its rate over time."""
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
        names = [
            name for name in {**modules, **rates, **operations} if name in {**rates, **operations}
        ]
        missed = [
            name
            for name, module in modules.items()
            if name not in names and (name in self._firing or _has_matrix(module))
        ]
        return table.write(names, rates, silent, operations, missed)


def _has_matrix(module: nn.Module) -> bool:
    """Whether it may have synapses of its own, as an LSTM has."""
    if isinstance(module, parametrize.ParametrizationList) or is_neuron(module):
        return False
    matrices = (
        name
        for name, p in module.named_parameters(recurse=False)
        if not nn.parameter.is_lazy(p) and p.dim() > 1
    )
    return isinstance(module, WEIGHTED) or any("weight" in name for name in matrices)


def _context() -> tuple[bool, bool]:
    """Tensors from inside either of these mean nothing outside."""
    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return bool(_torch.in_functorch_transform()), is_captured
