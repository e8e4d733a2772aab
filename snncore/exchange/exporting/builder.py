"""Collects the nodes of a model that is being traced, and joins those that count into a graph."""

import collections
import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import nir
import numpy as np
import torch
from torch import Tensor

from snncore.errors import NirError
from snncore.exchange import wiring
from snncore.exchange.network import Shape


@dataclasses.dataclass(eq=False)
class Node:
    name: str
    # A NIR node, or what makes one after the trace. With None it stands for its sources, as they
    # were one step earlier.
    content: Any
    sources: list["Node"]
    takes: Shape
    gives: Shape


def array_of(tensor: Tensor) -> Any:
    """Copies the tensor, in float32 unless it is in float64."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().to("cpu", dtype).numpy().copy()


def graph_of(inputs: Sequence[Node], outputs: Sequence[Node]) -> Any:
    nodes = [*dict.fromkeys([*inputs, *_upstream(outputs)])]
    intended = set()
    for node in nodes:
        earlier = [each for s in node.sources if s.content is None for each in s.sources]
        intended |= {(source, node) for source in earlier}
        node.sources = [*(s for s in node.sources if s.content is not None), *earlier]
    nodes = [node for node in nodes if node.content is not None]
    nodes += [scale for node in nodes for scale in _merge_repeats(node)]
    names = _names(nodes)
    edges = [(names[source], names[node]) for node in nodes for source in node.sources]
    graph = nir.NIRGraph({names[node]: _typed(node) for node in nodes}, edges, type_check=False)
    found = {edge for edge in wiring.delayed_edges(wiring.flatten(graph)) if len(edge[0]) == 1}
    for source, target in found ^ {((names[s],), (names[t],)) for s, t in intended}:
        raise NirError(
            f"NIR does not say which edge of a cycle is delayed, and a reader would disagree with "
            f"this model on the edge from {source[0]!r} to {target[0]!r}. Use snncore.Recurrent."
        )
    return graph


def _upstream(outputs: Iterable[Node]) -> Iterator[Node]:
    """What the outputs depend on, with a node's sources before it."""
    seen: set[Node] = set()
    stack = [(node, False) for node in outputs][::-1]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((source, False) for source in reversed(node.sources))]


def _merge_repeats(node: Node) -> Iterator[Node]:
    """Turns a repeated source into a Scale, since two nodes have one edge at most."""
    counts = collections.Counter(node.sources)
    node.sources = []
    for source, count in counts.items():
        if count > 1:
            scale = nir.Scale(np.full(node.takes, count, np.float32))
            yield (source := Node(f"{source.name}.scale", scale, [source], node.takes, node.takes))
        node.sources.append(source)


def _names(nodes: Iterable[Node]) -> dict[Node, str]:
    names: dict[Node, str] = {}
    taken = {"metadata"}  # nir.write gives that name a meaning.
    for node in nodes:
        name = plain = node.name.replace("/", "_")
        number = 0
        while name in taken:
            name = f"{plain}_{(number := number + 1)}"
        taken.add(names.setdefault(node, name))
    return names


def _typed(node: Node) -> Any:
    content = node.content() if callable(node.content) else node.content
    stated = content.input_type["input"], content.output_type["output"]
    if stated[0] is not None and tuple(map(tuple, stated)) != (node.takes, node.gives):
        warnings.warn(
            f"nir {nir.version} miscounts the shapes of {node.name!r}, as of any grouped or "
            "non-square convolution. Other tools must read this graph with type_check=False.",
            RuntimeWarning,
            stacklevel=1,
        )
    content.input_type = {"input": np.array(node.takes)}
    content.output_type = {"output": np.array(node.gives)}
    return content
