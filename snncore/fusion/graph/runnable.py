"""Makes a graph run eagerly as the model would. Dynamo writes some calls for torch's compiler."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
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
                if function := _EAGER.get(getattr(node.target, "__name__", "")):
                    nodes.retarget(node, function, *node.args, **node.kwargs)
            inner.recompile()
    return module.forward


def _checkpoint(body: GraphModule, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo's mark would not restore the random generators."""
    kwargs |= {"use_reentrant": False, **_torch.checkpoint_settings(body)}
    return checkpoint(body, *args, **kwargs)


def _data(tensor: Tensor) -> Tensor:
    """Dynamo's own spelling would hide from `packed_spikes` that the spikes may now change."""
    return tensor.data


_EAGER: dict[str, Callable[..., Any]] = {
    "tag_activation_checkpoint": _checkpoint,
    "_get_data_attr": _data,
}
