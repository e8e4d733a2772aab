"""Lets a model run once, and then puts back what running changes."""

import contextlib
import copy
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from snncore import _torch
from snncore.nn.probe import ATTRIBUTE, probe_of

_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque, set)


def copied(inputs: Any) -> Any:
    """An example's inputs with a copy of each tensor, which the run may change."""
    return _torch.tree_map_only(Tensor, Tensor.clone, inputs)


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Restores tensors, attributes such as a carried state, and the random generators."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("the model has lazy layers with no parameters yet. Call it once first.")
    with contextlib.ExitStack() as undo:
        _fork_generators(undo)
        seen: dict[int, Any] = {}
        for module in model.modules():
            _protect(vars(module), seen, undo)
            if probe_of(module):
                vars(module)[ATTRIBUTE] = None  # A monitor does not count this run.
        yield


def _protect(value: Any, seen: dict[int, Any], undo: contextlib.ExitStack) -> Any:
    """Returns what the run uses in place of `value`, so the model's tensors keep their values."""
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = value
    if type(value) is nn.Parameter:
        undo.callback(setattr, value, "data", value.data)
        value.data = value.data.clone()
    elif type(value) is Tensor and not value.requires_grad:
        seen[id(value)] = value.clone()
    elif isinstance(value, torch.Generator):
        undo.callback(value.set_state, value.get_state())
    elif type(value) in _CONTAINERS:
        undo.callback(_refill, value, copy.copy(value))
        if not isinstance(value, set):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                value[key] = _protect(item, seen, undo)
    return seen[id(value)]


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _fork_generators(undo: contextlib.ExitStack) -> None:
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    undo.enter_context(torch.random.fork_rng(gpus))
    undo.callback(random.setstate, random.getstate())
    if numpy := sys.modules.get("numpy"):
        undo.callback(numpy.random.set_state, numpy.random.get_state())
