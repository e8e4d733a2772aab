"""Makes T symbolic at the first capture. Dynamo would wait until it has seen a second one."""

from collections.abc import Callable
from typing import Any

import torch

from snncore import _torch
from snncore.backends.layout import memory_order
from snncore.compiler import nodes
from snncore.compiler.loops.record import lessons


def install() -> None:
    builder = _torch.dynamo("variables.builder")
    is_dynamic: Callable[..., bool] = builder.is_dynamic_source

    def is_dynamic_or_a_length(name: str, *args: Any) -> bool:
        return (_torch.compiles_for_us() and name in lessons().lengths) or is_dynamic(name, *args)

    builder.is_dynamic_source = is_dynamic_or_a_length


def generalize(frame: Any, source: Any, steps: int | None) -> None:
    """Starts the capture again if something new may hold T. `source` is that of the loop's end.

    A size that only happens to equal T becomes symbolic too, which costs little.
    """
    known, graph = lessons(), frame.output
    before = len(known.lengths) + len(known.sequences)
    if source is not None and _torch.may_be_symbolic(source):
        known.lengths.add(source.name)
    for node in graph.graph.find_nodes(op="placeholder"):
        fake, source = nodes.value_of(node), node.meta["grapharg"].source
        if not nodes.is_tensor(node) or source is None or not _torch.may_be_symbolic(source, fake):
            continue
        sizes = [*map(_torch.size_hint, fake.shape)]
        if steps in sizes and source.name not in known.sequences:
            known.sequences.add(source.name)
            longer = [size + (size == steps) for size in sizes]
            order = memory_order([*map(_torch.size_hint, fake.stride())])
            example = torch.empty_permuted(longer, order, device="meta")
            note_size = _torch.dynamo("variables.builder:record_automatic_dynamic")
            note_size(graph.root_tx, source.name, example)
    if len(known.lengths) + len(known.sequences) > before:
        _torch.restart_capture()
