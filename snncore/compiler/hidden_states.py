"""Finds the states that a step keeps in modules, by taking one step that leaves no trace."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from snncore import _torch
from snncore.compiler.capture import capture_paused
from snncore.errors import SnnError
from snncore.nn.example_run import copied, leaving_no_trace

HiddenState = tuple[nn.Module, str]


def find_hidden_states(
    step: Callable[..., Any], owner: nn.Module, *arguments: Any
) -> list[HiddenState]:
    """The attributes with a batch axis that the step assigns, in any module that it calls."""
    before: dict[nn.Module, dict[str, tuple[Tensor, int]]] = {}
    thread, batch = threading.get_ident(), _torch.tree_leaves(arguments)[0].shape[:1]
    with contextlib.ExitStack() as undo:

        def meet(module: nn.Module, _: object = None) -> None:
            if module not in before and threading.get_ident() == thread:
                undo.enter_context(leaving_no_trace(module))
                for each in module.modules():
                    found = {name: (old, _torch.known_version(old)) for name, old in _tensors(each)}
                    before[each] = found

        meet(owner)
        hook = nn.modules.module.register_module_forward_pre_hook(meet)
        with hook, capture_paused(), torch.no_grad():
            step(*copied(arguments))
        states = []
        for module, known in before.items():
            for name, new in _tensors(module):
                old, version = known.get(name, (None, 0))
                is_changed = new is not old or _torch.known_version(new) != version
                if not is_changed or new.shape[:1] != batch:
                    continue
                if new is old or getattr(module, name, None) is not new:
                    raise SnnError(
                        f"lengths cannot hold the state {name!r} of a {type(module).__name__}, "
                        "since it changes in place or is no attribute. Assign it as `self.v = "
                        "...`, pass it along, or give the lengths to a neuron of snncore's."
                    )
                states.append((module, name))
        return states


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Its attributes and what they contain, which includes buffers and SpikingJelly's memories."""
    for attribute, value in vars(module).items():
        for name, each in value.items() if isinstance(value, dict) else [(attribute, value)]:
            tensors = [leaf for leaf in _torch.tree_leaves(each) if isinstance(leaf, Tensor)]
            yield from ((name, tensor) for tensor in tensors)
