"""Passes a number that changes between compiled calls as a tensor, so that one graph serves them.

Dynamo makes a float symbolic once it has seen a second value. An op would fix it again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from snncore import _torch
from snncore.backends.contract import arithmetic_dtype


def is_changing(value: Any) -> bool:
    """Other compilers get the number, since a CPU tensor would cost them their CUDA graph."""
    if not (isinstance(value, float) and is_dynamo_compiling() and _torch.compiles_for_us()):
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # Dynamo has imported it.

    return not has_static_value(value)


def with_tensors(values: Sequence[Any], x: Tensor) -> list[Any]:
    return [
        torch.ones((), dtype=arithmetic_dtype(x.dtype), device=x.device) * value
        if is_changing(value)
        else value
        for value in values
    ]
