"""Copies for compiled code to keep for backward, where torch would miss a change to the original.

Under hooks for saved tensors, as in checkpointing, torch checks no version. An eager call checks
them itself, in `memory/changes.py`. Compiled code cannot: its views have versions of their own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from snncore import _torch
from snncore.memory.saved import foreign_hook
from snncore.runtime.call_cache import PLAIN_TYPES


@torch.library.custom_op("snncore::copy", mutates_args=())
def opaque_copy(tensor: Tensor) -> Tensor:
    """A compiler would remove a `clone`, or repeat it in backward."""
    return tensor.clone()


opaque_copy.register_fake(torch.empty_like)
opaque_copy.register_autograd(lambda _, gradient: gradient)


def needs_copies() -> bool:
    """Whether the code that is being compiled will run under such hooks.

    Our own backend needs none here, since its pass `kept_tensors` copies whatever may change.
    """
    return is_dynamo_compiling() and not _torch.compiles_for_us() and runs_under_hooks()


@_torch.constant_under_compile
def runs_under_hooks() -> bool:
    if _torch.CHANGE_CHECK.is_off():
        return True
    is_hooked = foreign_hook() is not None
    is_guarded = _torch.guard_compiled_code(lambda: (foreign_hook() is not None) == is_hooked)
    return is_hooked or not is_guarded


def copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """An nn.Parameter is left to torch, as in its own layers."""
    return [
        tensor if isinstance(tensor, nn.Parameter) else opaque_copy(tensor) for tensor in tensors
    ]


def copies_if_traced(tensors: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """For an exported program. Compiling one runs none of our code that could guard on hooks."""
    is_kept = torch.compiler.is_exporting()
    return tuple(
        tensor if is_kept or tensor is None or type(tensor) in PLAIN_TYPES else opaque_copy(tensor)
        for tensor in tensors
    )


def can_change(tensor: Tensor) -> bool:
    """torch refuses to change a leaf that requires grad, or an expanded tensor."""
    return not is_expanded(tensor) and not (tensor.is_leaf and tensor.requires_grad)


def is_expanded(tensor: Tensor) -> bool:
    return 0 in [stride for stride in tensor.stride() if type(stride) is int]


def own_copy(x: Tensor) -> Tensor:
    """For an eager call in a compiled model, so that backward and the user never share `x`."""
    is_plain = type(x) is Tensor and x.layout == torch.strided
    return x.clone() if is_plain and torch.is_grad_enabled() and can_change(x) else x
