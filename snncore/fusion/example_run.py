"""Lets a model run once, and then puts back what running changes."""

import contextlib
import copy
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Restores buffers, attributes such as a carried state, and the random generators."""
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    containers = [
        (value, copy.copy(value))
        for _, before in attributes
        for value in before.values()
        if isinstance(value, dict | list | set)
    ]
    # The run gets copies, so the model's own tensors keep their values and their versions.
    copies: dict[int, Tensor] = {}
    for module in model.modules():
        for home in (module._buffers, vars(module)):
            for name, value in home.items():
                if isinstance(value, Tensor) and not value.requires_grad:
                    home[name] = copies.setdefault(id(value), value.clone())
    try:
        with _forked_generators():
            yield
    finally:
        for container, before in (*attributes, *containers):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)


@contextlib.contextmanager
def _forked_generators() -> Iterator[None]:
    numpy: Any = sys.modules.get("numpy")
    states = random.getstate(), numpy and numpy.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(states[0])
        if numpy:
            numpy.random.set_state(states[1])
