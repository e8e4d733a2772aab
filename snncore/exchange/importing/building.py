"""Joins a graph's layers into a `Network`."""

import keyword
import re
import warnings
from typing import Any

import nir
import numpy as np
import torch
from torch import nn

from snncore.errors import NirError
from snncore.exchange import euler, wiring
from snncore.exchange.importing.nodes import Built, Site, build
from snncore.exchange.importing.reading import graph_of
from snncore.exchange.layers import BiasedRecurrent
from snncore.exchange.network import OPEN_NAMES, Network, Shape, Stage, Wire
from snncore.exchange.wiring import Flat, Path
from snncore.nn.neuron import Neuron
from snncore.nn.recurrent import Recurrent


def network_of(graph_or_path: Any, dt: float) -> Network:
    flat = wiring.flatten(graph_of(graph_or_path))
    _add_missing_ends(flat)
    built, delayed = _built(flat, dt), wiring.delayed_edges(flat)
    keys = _keys(list(built))

    def wire(path: Path) -> Wire:
        now = [keys[source] for source in flat.sources[path] if (source, path) not in delayed]
        earlier = [keys[source] for source in flat.sources[path] if (source, path) in delayed]
        return keys[path], built[path].takes, tuple(now), tuple(earlier)

    inputs, outputs = flat.of_type(nir.Input), flat.of_type(nir.Output)
    layers: dict[str, nn.Module] = {}
    stages: list[Stage] = []
    for stage in wiring.stages(flat, delayed):
        if stage[0] in (*inputs, *outputs):
            continue
        if _is_recurrent_layer(flat, built, stage):
            feedback, neuron = stage
            flat.sources[neuron].remove(feedback)
            layer = _recurrent(built[neuron].layer, built[feedback].layer)
            built[neuron], stage = Built(layer, built[feedback].takes, ()), [neuron]
        elif any(target in stage for _, target in delayed):
            warnings.warn(
                f"the cycle of {['.'.join(path) for path in stage]!r:.400} takes one step at a "
                "time, which is slow. Only a neuron with one Linear or Affine back to itself has "
                "a kernel.",
                RuntimeWarning,
                stacklevel=3,
            )
        layers |= {keys[path]: built[path].layer for path in stage}
        stages.append(tuple(map(wire, stage)))
    shapes = {keys[path]: built[path].gives for path in inputs}
    resting = [keys[path] for path in built if euler.starts_at_rest(flat.nodes[path])]
    return Network(layers, shapes, stages, [wire(path) for path in outputs], resting)


def _add_missing_ends(flat: Flat) -> None:
    """Gives a node with no edge to it an Input, and one with none from it an Output, as in nir."""
    read = {source for source, _ in flat.edges()}
    for path, node in list(flat.nodes.items()):
        is_input, is_output = isinstance(node, nir.Input), isinstance(node, nir.Output)
        if (is_input and flat.sources[path]) or (is_output and path in read):
            raise NirError(f"an edge leads {'to' if is_input else 'from'} {flat.describe(path)}.")
        if not (is_input or is_output or flat.sources[path]):
            start, shape = (*path, "input"), (getattr(node, "input_type", None) or {}).get("input")
            flat.nodes[start], flat.sources[start] = nir.Input({"input": shape}), []
            flat.sources[path] = [start]
        if not (is_input or is_output or path in read):
            end = (*path, "output")
            flat.nodes[end], flat.sources[end] = nir.Output({"output": None}), [path]
    for cls in (nir.Input, nir.Output):
        if not flat.of_type(cls):
            raise NirError(f"the graph has no {cls.__name__} node. Add one, with an edge.")


def _built(flat: Flat, dt: float) -> dict[Path, Built]:
    """Builds each node's layer, with shapes that follow from the inputs'. Checks every edge."""
    built: dict[Path, Built] = {}

    def site(path: Path, source: Path) -> Site:
        names = flat.describe(path), flat.describe(source)
        return Site(flat.nodes[path], *names, built[source].gives, dt)

    for path in wiring.walk(flat):
        node, known = flat.nodes[path], [source for source in flat.sources[path] if source in built]
        if isinstance(node, nir.Input):
            shape = _input_shape(node, flat.describe(path))
        elif isinstance(node, nir.Output):
            shape, stated = built[known[0]].gives, node.output_type.get("output")
            if stated is not None and np.size(stated):
                site(path, known[0]).expect(np.ravel(stated))
        else:
            built[path] = build(site(path, known[0]))
            continue
        built[path] = Built(nn.Identity(), shape, shape)
    for path in flat.nodes.keys() - built.keys():
        raise NirError(f"no input reaches {flat.describe(path)}. Give it an edge, or remove it.")
    for source, path in flat.edges():
        site(path, source).expect(built[path].takes)
    return built


def _input_shape(node: Any, where: str) -> Shape:
    stated = np.ravel(next(iter(node.input_type.values())))
    if stated.dtype.kind not in "iuf" or not ((stated >= 1) & (stated % 1 == 0)).all():
        raise NirError(f"{where} needs a shape of whole numbers, but has {stated.tolist()!r:.80}.")
    return tuple(map(int, stated))


def _keys(paths: list[Path]) -> dict[Path, str]:
    """Names each layer with an identifier, since torch's compilers write that name into code."""
    taken = {*dir(Network({}, {}, (), (), ())), *keyword.kwlist} - OPEN_NAMES
    keys: dict[Path, str] = {}
    for path in sorted(paths, key=lambda path: (len(path), not path[0].isidentifier(), path)):
        key = re.sub("[^A-Za-z0-9_]", "_", "_".join(path))
        key = key if key[:1].isalpha() or key.isdigit() else f"node_{key}"
        while key in taken:
            key = f"{key}_" if key[0].isalpha() else f"node_{key}"
        taken.add(keys.setdefault(path, key))
    return keys


def _is_recurrent_layer(flat: Flat, built: dict[Path, Built], stage: list[Path]) -> bool:
    """Whether a cycle is one neuron and a weight that serves nothing else, and so comes first."""
    if [type(built[path].layer) for path in stage] != [nn.Linear, Neuron]:
        return False
    feedback, neuron = stage
    edges = [edge for edge in flat.edges() if feedback in edge]
    return sorted(edges) == sorted([(feedback, neuron), (neuron, feedback)])


def _recurrent(neuron: Any, feedback: Any) -> Recurrent:
    for name, constant in list(neuron.named_buffers()):  # They may have leading ones.
        setattr(neuron, name, constant.flatten())
    cls = Recurrent if feedback.bias is None else BiasedRecurrent
    with torch.device("meta"):
        layer = cls(neuron, feedback.in_features)
    for name, parameter in feedback.named_parameters():
        setattr(layer, name, parameter)
    return layer
