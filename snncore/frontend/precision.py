"""`Precision`: the number formats of a low-precision experiment."""

from dataclasses import dataclass, fields

import torch

from snncore.backends.contract import CONVERSIONS
from snncore.program.graph import FLOAT_FORMATS, FORMATS, Formats

_NAMES = dict(zip(CONVERSIONS.values(), FORMATS, strict=True))


@dataclass(frozen=True, repr=False)
class Precision:
    """Number formats, each independent of the others. None leaves a format at its default.

    Rounding in the forward pass lets gradients through unchanged. Bool, uint8 and float8 results
    carry no gradient.

    Args:
        storage: What the input is rounded to before use and kept in for backward, and the dtype
            of traces.
        forward: Each value and result of the forward pass is rounded to it.
        backward: Each gradient of the backward pass is rounded to it.
        spikes: The dtype of the output. It may also be `torch.bool` or `torch.uint8`.

    Example:
        >>> layer = snncore.LIF(precision=snncore.Precision(spikes=torch.bfloat16))
        >>> layer(torch.rand(4, 2, 8)).dtype
        torch.bfloat16
    """

    storage: torch.dtype | None = None
    forward: torch.dtype | None = None
    backward: torch.dtype | None = None
    spikes: torch.dtype | None = None

    def __post_init__(self) -> None:
        for role in Formats._fields:
            dtype, accepted = getattr(self, role), FORMATS if role == "spikes" else FLOAT_FORMATS
            is_dtype = isinstance(dtype, torch.dtype)
            if dtype is not None and not (is_dtype and _NAMES.get(dtype) in accepted):
                raise (ValueError if is_dtype else TypeError)(
                    f"{role} must be None or one of torch.{', torch.'.join(accepted)}, but got "
                    f"{dtype!r:.80}"
                )

    def __repr__(self) -> str:
        chosen = ((field.name, getattr(self, field.name)) for field in fields(self))
        return f"Precision({', '.join(f'{role}={dtype}' for role, dtype in chosen if dtype)})"


def check_precision(precision: object) -> None:
    if precision is not None and not isinstance(precision, Precision):
        raise TypeError(
            "precision must be a snncore.Precision, such as Precision(storage=torch.bfloat16), or "
            f"None, but got {precision!r:.80}"
        )


def formats_of(precision: Precision | None) -> Formats | None:
    if precision is None:
        return None
    dtypes = [getattr(precision, role) for role in Formats._fields]
    return Formats(*[None if dtype is None else _NAMES[dtype] for dtype in dtypes])
