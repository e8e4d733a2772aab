"""The arguments with which `dump` and `bench` describe a layer and its input."""

import argparse
import ast
import dataclasses
import math
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import torch

import snncore
from snncore.backends.contract import DTYPES
from snncore.program.graph import FORMATS, Formats

BUILT_INS = {
    name: cls
    for name, cls in vars(snncore).items()
    if isinstance(cls, type) and issubclass(cls, snncore.Neuron) and cls is not snncore.Neuron
}
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
_MAX_RECURRENT_SIZE = 8192  # Making a larger weight orthogonal takes minutes.


def add_arguments(parser: argparse.ArgumentParser, default_neuron: str) -> None:
    parser.add_argument(
        "neuron",
        nargs="?",
        help="a built-in such as LIF, or module:name of your own layer or its class (default: "
        f"{default_neuron})",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an argument of the neuron, such as v_reset=None or surrogate=ATan",
    )
    parser.add_argument(
        "--precision",
        action="append",
        default=[],
        metavar="ROLE=FORMAT",
        help="a format of its Precision, such as storage=float8_e4m3fn",
    )
    parser.add_argument("--dtype", choices=_DTYPES, default="float32", help="default: float32")
    parser.add_argument(
        "--shape",
        type=int,
        nargs="+",
        metavar="SIZE",
        help="T, then the rest (default: 4 1048576, or 100 128 128 if recurrent)",
    )
    parser.add_argument(
        "--recurrent", action="store_true", help="feed its output back, for a shape of T, batch, H"
    )


def meta_input(options: argparse.Namespace) -> torch.Tensor:
    options.shape = options.shape or ([100, 128, 128] if options.recurrent else [4, 1 << 20])
    if options.recurrent and len(options.shape) != 3:
        raise ValueError(f"with --recurrent, --shape is T, batch and H, but got {options.shape}")
    if options.recurrent and options.shape[2] > _MAX_RECURRENT_SIZE:
        raise ValueError(f"with --recurrent, H may be {_MAX_RECURRENT_SIZE} at most")
    if min(options.shape) < 1:
        raise ValueError(f"--shape must be sizes of at least 1, but got {options.shape}")
    if math.prod(options.shape) >= 1 << 48:
        raise ValueError(f"--shape {options.shape} has more elements than any device can hold")
    return torch.empty(options.shape, dtype=_DTYPES[options.dtype], device="meta")


def make_layer(name: str, options: argparse.Namespace) -> snncore.Neuron:
    layer = _layer(name, dict(map(_argument, options.set)))
    if options.precision:
        formats = dict(map(_format, options.precision))
        layer._precision = dataclasses.replace(layer._precision or snncore.Precision(), **formats)
    return layer


def as_asked(
    neuron: snncore.Neuron, options: argparse.Namespace
) -> snncore.Neuron | snncore.Recurrent:
    """The neuron, or with --recurrent a layer around it, whose weight has the input's dtype."""
    if not options.recurrent:
        return neuron
    layer = snncore.Recurrent(neuron, options.shape[2])
    layer.weight = torch.nn.Parameter(layer.weight.detach().to(_DTYPES[options.dtype]))
    return layer


def _format(assignment: str) -> tuple[str, torch.dtype]:
    role, _, name = assignment.partition("=")
    if role not in Formats._fields or name.removeprefix("torch.") not in FORMATS:
        raise ValueError(
            f"--precision takes ROLE=FORMAT, but got {assignment!r}. The roles are "
            f"{', '.join(Formats._fields)}, and the formats {', '.join(FORMATS)}."
        )
    return role, getattr(torch, name.removeprefix("torch."))


def _argument(assignment: str) -> tuple[str, Any]:
    name, equals, text = assignment.partition("=")
    if not equals:
        raise ValueError(f"--set takes NAME=VALUE, but got {assignment!r}")
    if text in snncore.surrogate.__all__:
        return name, getattr(snncore.surrogate, text)()
    try:
        return name, ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return name, text


def _layer(name: str, arguments: dict[str, Any]) -> snncore.Neuron:
    found: Callable[..., Any] | None = BUILT_INS.get(name)
    if ":" in name:
        sys.path.append(os.getcwd())
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise ValueError(f"cannot import {name}: {error}") from error
    if isinstance(found, snncore.Neuron):
        for parameter, value in arguments.items():
            found.params[parameter] = value
        return found
    layer = found(**arguments) if isinstance(found, type) else None
    if not isinstance(layer, snncore.Neuron):
        raise ValueError(
            f"{name} is no neuron. Give one of {', '.join(BUILT_INS)}, or module:name of a "
            "snncore.Neuron or a subclass of it. Wrap a step in snncore.Neuron first."
        )
    return layer
