"""A pass."""

from torch.fx import Graph


def rewrite(graph: Graph) -> int:
    return 0
