"""Checks on what a call is given. None of them waits for the GPU."""

import torch
from torch import Tensor, nn

from snncore.backends.contract import DTYPES


def check_module(name: str, module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"{name} must be an nn.Module, but got a {type(module).__name__}")


def check_format(what: str, version: int, newest: int, other_cure: str = "") -> None:
    if version > newest:
        raise ValueError(
            f"{what} in format {version}, and this snncore reads formats up to {newest}. Upgrade "
            f"snncore{other_cure}."
        )


def check_input(x: object, time_axis: int = 0) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, but got a {type(x).__name__}")
    if x.dtype not in DTYPES:
        raise TypeError(
            f"x must be float32, float16, bfloat16 or float64, but got {x.dtype}. Convert it with "
            "x.float()."
        )
    if x.layout != torch.strided:
        raise TypeError(
            f"x must be a dense tensor, but got {x.layout}. Convert it with to_dense()."
        )
    if x.dim() <= time_axis or x.shape[time_axis] == 0:
        raise ValueError(
            f"x must have the shape {'[batch, T, ...]' if time_axis else '[T, ...]'} with at least "
            f"one time step T, but got {list(x.shape)}"
        )


def fits(tensor: Tensor, x: Tensor) -> bool:
    """Whether it is on the input's device, and broadcasts to one time step."""
    if tensor.device != x.device or tensor.dim() >= x.dim():
        return False
    sizes = zip(tensor.shape, x.shape[x.dim() - tensor.dim() :], strict=True)
    return all(size == 1 or size == full for size, full in sizes)


def check_operand(name: str, tensor: Tensor, x: Tensor) -> None:
    if fits(tensor, x):
        return
    if tensor.device != x.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but must be on the input's device, {x.device}. Move "
            "it, or its module, with .to(device)."
        )
    raise ValueError(
        f"{name} has the shape {list(tensor.shape)}, but must broadcast to one time step of the "
        f"input, {list(x.shape[1:])}. Sizes line up from the right: [C, 1, 1] for the channels of "
        "[batch, C, H, W]."
    )
