"""Opens a NIR file, or says why it cannot."""

import os
from collections.abc import Iterator
from typing import Any

import h5py
import nir

from snncore.errors import NirError

_HDF5_SIGNATURE = b"\x89HDF"


def graph_of(graph_or_path: Any) -> Any:
    if isinstance(graph_or_path, nir.NIRGraph):
        return graph_or_path
    if not isinstance(graph_or_path, str | os.PathLike):
        cure = " Use nir.NIRGraph.from_list(node)." * isinstance(graph_or_path, nir.NIRNode)
        raise TypeError(
            "from_nir takes a nir.NIRGraph or the path of a file, but got a "
            f"{type(graph_or_path).__name__}.{cure}"
        )
    path = os.path.expanduser(graph_or_path)
    with open(path, "rb") as file:  # Its errors are plainer than those of HDF5.
        start = file.read(len(_HDF5_SIGNATURE))
    try:
        # nir's own check refuses old files and some right convolutions. Ours comes later.
        return nir.read(path, type_check=False)
    except Exception as error:
        raise NirError(f"{path!r} {_fault(path, start, error)}") from error


def _fault(path: str, start: bytes, error: Exception) -> str:
    try:
        with h5py.File(path, "r") as file:
            if "node/type" not in file:
                return "is an HDF5 file, but not NIR. Save a graph with nir.write."
            for name, kind in _types(file["node"], ()):
                if kind not in _known_types():
                    return (
                        f"has the node {name!r:.200} of the unknown type {kind!r:.80}. If a newer "
                        f"NIR than {nir.version} wrote it, try: pip install --upgrade nir"
                    )
            if (kind := next(_types(file["node"], ()))[1]) != "NIRGraph":
                return f"holds one {kind} and no graph. Save nir.NIRGraph.from_list(node)."
    except (OSError, KeyError, RuntimeError):
        if _HDF5_SIGNATURE.startswith(start):
            return "is truncated or damaged. Copy or download it again."
        return "is not a NIR file, which is HDF5. Save a graph with nir.write."
    return f"holds no graph that nir {nir.version} can read: {type(error).__name__}: {error!s:.400}"


def _known_types() -> set[str]:
    return {cls.__name__ for cls in nir.NIRNode.__subclasses__() if hasattr(nir, cls.__name__)}


def _types(node: Any, within: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    kind = node["type"][()] if "type" in node else b""
    yield ".".join(within), kind.decode(errors="replace") if isinstance(kind, bytes) else str(kind)
    for name, inner in node.get("nodes", {}).items():
        if isinstance(inner, h5py.Group):
            yield from _types(inner, (*within, name))
