"""Makes a graph runnable. In Dynamo's, `checkpoint` is only a mark for torch's own compiler."""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, GraphModule
from torch.utils.checkpoint import checkpoint

from snncore import _torch
from snncore.fusion.graph import nodes


def runnable(captured: GraphModule, graph: Graph) -> Callable[..., Any]:
    """`captured` owns the graphs that this one calls."""
    module = GraphModule(captured, graph)
    for inner in module.modules():
        if isinstance(inner, GraphModule):
            for node in inner.graph.nodes:
                if getattr(node.target, "__name__", None) == "tag_activation_checkpoint":
                    nodes.retarget(node, _checkpoint, *node.args, **node.kwargs)
            inner.recompile()
    return module.forward


def _checkpoint(body: GraphModule, /, *args: Any, **kwargs: Any) -> Any:
    """The mark would neither restore the random generators nor, in torch 2.11, save memory."""
    kwargs |= {"use_reentrant": False, **_torch.checkpoint_settings(body)}
    return checkpoint(body, *args, **kwargs)
