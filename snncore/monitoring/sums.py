"""What the totals of neurons and of weights share."""

from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor

FOLD_AT = 16  # Calls. Adding them up together takes a few kernels for them all.


def wide(tensor: Tensor) -> Tensor:
    """As float64, which Apple's GPUs lack."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def by_shape(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Groups to stack. `DataParallel` may have left them on several devices."""
    groups: dict[object, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        group = groups[tensor.shape]
        group.append(tensor.to(group[0]) if group else tensor)
    return [*groups.values()]
