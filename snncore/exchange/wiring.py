"""A NIR graph as one flat graph, and the edges that delay its cycles."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import networkx
import nir

from snncore.errors import NirError

Path = tuple[str, ...]  # A node's name, after those of the graphs that hold it.
Edge = tuple[Path, Path]
_STATELESS = (
    *(nir.Affine, nir.Linear, nir.Scale, nir.Conv1d, nir.Conv2d),
    *(nir.SumPool2d, nir.AvgPool2d, nir.Flatten),
)


class Flat(NamedTuple):
    nodes: dict[Path, Any]
    sources: dict[Path, list[Path]]  # A node that is there twice counts twice.

    def of_type(self, cls: type) -> list[Path]:
        return sorted((p for p, node in self.nodes.items() if isinstance(node, cls)), key=_by_name)

    def describe(self, path: Path) -> str:
        return f"the node {'.'.join(path)!r:.200} ({type(self.nodes[path]).__name__})"

    def edges(self) -> list[Edge]:
        return [(source, path) for path, sources in self.sources.items() for source in sources]


def _by_name(path: Path) -> tuple[list[str], Path]:
    """A key for sorting, by which `input_2` comes before `input_10`."""
    return [re.sub("[0-9]+", lambda number: number[0].zfill(20), name) for name in path], path


def flatten(graph: Any) -> Flat:
    """Joins nested graphs into one. Only the outer graph's Input and Output nodes stay."""
    flat = Flat(dict(_nodes(graph, ())), {})
    given: dict[Path, list[Path]] = {path: [] for path in flat.nodes}
    for source, target in _edges(graph, ()):
        given[target].append(source)
    ports = {
        path
        for path, node in flat.nodes.items()
        if len(path) > 1 and isinstance(node, nir.Input | nir.Output)
    }

    def behind_ports(path: Path, passed: tuple[Path, ...]) -> list[Path]:
        if path in passed or not given[path]:
            raise NirError(f"nothing reaches {flat.describe(path)}. Give it an edge, or remove it.")
        return [
            origin
            for source in given[path]
            for origin in (behind_ports(source, (*passed, path)) if source in ports else [source])
        ]

    for path in [path for path in flat.nodes if path not in ports]:
        flat.sources[path] = behind_ports(path, ()) if given[path] else []
    for path in ports:
        del flat.nodes[path]
    return flat


def _nodes(graph: Any, within: Path) -> Iterator[tuple[Path, Any]]:
    for name, node in graph.nodes.items():
        if isinstance(node, nir.NIRGraph):
            yield from _nodes(node, (*within, str(name)))
        else:
            yield (*within, str(name)), node


def _edges(graph: Any, within: Path) -> Iterator[Edge]:
    if len({tuple(edge) for edge in graph.edges}) < len(graph.edges):
        twice = next(edge for at, edge in enumerate(graph.edges) if edge in graph.edges[:at])
        raise NirError(f"the edge {twice!r:.200} is there twice. Remove one, or use a Scale of 2.")
    for source, target in graph.edges:
        yield _end(graph, within, source, nir.Output), _end(graph, within, target, nir.Input)
    for name, node in graph.nodes.items():
        if isinstance(node, nir.NIRGraph):
            yield from _edges(node, (*within, str(name)))


def _end(graph: Any, within: Path, name: Any, port: type) -> Path:
    """Finds an edge's end, which names a node, a nested graph with one such port, or `a.node`."""
    if name not in graph.nodes:
        for outer, inner in graph.nodes.items():
            if isinstance(inner, nir.NIRGraph) and str(name).startswith(f"{outer}."):
                return _end(inner, (*within, str(outer)), name.removeprefix(f"{outer}."), port)
        raise NirError(f"an edge names {name!r:.200}, and the graph has no such node.")
    path, node = (*within, str(name)), graph.nodes[name]
    if not isinstance(node, nir.NIRGraph):
        return path
    ports = [str(name) for name, each in node.nodes.items() if isinstance(each, port)]
    if len(ports) != 1:
        raise NirError(
            f"an edge names the graph {name!r:.200}, which has {len(ports)} {port.__name__} nodes. "
            "Name one of its nodes in the edge, as graph.node."
        )
    return (*path, ports[0])


def walk(flat: Flat) -> list[Path]:
    """The nodes that the inputs reach. Only an edge that closes a cycle leads back in this order.

    It is that of a depth-first search by name, so the order within a file has no effect.
    """
    starts = [((), path) for path in flat.of_type(nir.Input)]
    graph = networkx.DiGraph([*starts, *sorted(flat.edges(), key=lambda edge: _by_name(edge[1]))])
    return [*networkx.dfs_postorder_nodes(graph, ())][-2::-1]


def delayed_edges(flat: Flat) -> set[Edge]:
    """The edge that delays each cycle. It lies before the weights, so their bias counts at once."""
    position = {path: at for at, path in enumerate(walk(flat))}
    graph = networkx.MultiDiGraph(flat.edges())
    delayed = set()
    for source, target in flat.edges():
        if position[source] >= position[target]:
            while (
                isinstance(flat.nodes[source], _STATELESS)
                and graph.in_degree(source) == graph.out_degree(source) == 1
            ):
                source, target = flat.sources[source][0], source
            delayed.add((source, target))
    return delayed


def stages(flat: Flat, delayed: set[Edge]) -> list[list[Path]]:
    """Single nodes and whole cycles, in an order in which they can run."""
    position = {path: at for at, path in enumerate(walk(flat))}
    graph = networkx.DiGraph(flat.edges())
    cycles = networkx.condensation(graph)
    members = networkx.get_node_attributes(cycles, "members")
    graph.remove_edges_from(delayed)
    in_order = networkx.lexicographical_topological_sort
    return [
        [*in_order(graph.subgraph(members[cycle]), position.get)]
        for cycle in in_order(cycles, lambda cycle: min(position[path] for path in members[cycle]))
    ]
