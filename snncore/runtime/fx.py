"""Makes a call one node of a `torch.fx` graph, whatever the tracer takes for a leaf."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor, nn
from torch.fx import Proxy

from snncore import _torch
from snncore.errors import SnnError

_T = TypeVar("_T")


def has_proxy(x: object) -> bool:
    """For an input, or a tuple of them."""
    return isinstance(x[0] if type(x) is tuple and x else x, Proxy)


def as_leaf(method: Callable[..., _T], layer: nn.Module, x: Any) -> Callable[..., _T]:
    """Stands for `method` on that layer and first argument. Call it with the other arguments."""
    tracer: Any = _proxies(x)[0].tracer
    if tracer.root is layer:
        raise SnnError(
            "torch.fx takes this layer as a leaf, so it cannot be the root. Trace "
            "nn.Sequential(layer) instead."
        )
    path, name = tracer.path_of_module(layer), method.__name__
    is_own = getattr(getattr(layer, name), "__func__", None) is method

    def add_node(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("lengths") is None:
            kwargs.pop("lengths", None)
        # The tracer has already run any hooks, and a subclass's code, which must not run twice.
        if name == "forward" and is_own and not _torch.is_hooked(layer):
            return tracer.create_proxy("call_module", path, (x, *args), kwargs)
        given = (tracer.create_proxy("get_attr", path, (), {}), x, *args)
        kind, target = ("call_method", name) if is_own else ("call_function", method)
        return tracer.create_proxy(kind, target, given, kwargs)

    return add_node


def function_as_node(function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    """A graph cannot hold a step or a surrogate, so the node's target has those built in.

    For a tracer that knows the function, the target has the attributes `function` and `arguments`.
    The latter takes the node's arguments, and returns the call's own `(args, kwargs)`.
    """
    leaves, form = _torch.tree_flatten((args, kwargs))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Proxy | Tensor)]
    fixed = [None if at in places else leaf for at, leaf in enumerate(leaves)]

    def arguments(*tensors: Any) -> Any:
        given = dict(zip(places, tensors, strict=True))
        return form.unflatten([given.get(at, leaf) for at, leaf in enumerate(fixed)])

    def fused(*tensors: Any) -> Any:
        args, kwargs = arguments(*tensors)
        return function(*args, **kwargs)

    vars(fused).update(function=function, arguments=arguments)
    tracer = _proxies(leaves)[0].tracer
    node: Any = tracer.create_proxy("call_function", fused, tuple(leaves[at] for at in places), {})
    return cast("_T", node)


def _proxies(values: Any) -> list[Proxy]:
    return [leaf for leaf in _torch.tree_leaves(values) if isinstance(leaf, Proxy)]
