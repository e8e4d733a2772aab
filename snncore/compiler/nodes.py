"""What a node of Dynamo's graph does, as far as the passes need to know."""

import functools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from traceback import FrameSummary
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Graph, Node

from snncore import _torch
from snncore.compiler import findings, functions

VALUE = "example_value"  # Dynamo's key for the fake tensor, with the plain model's strides.
IS_STRETCHED = "snncore_is_stretched"  # On a node that runs several layers in stretches of time.
_RESHAPING = functions.named(
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    "contiguous",
)
CHANGING_METADATA = frozenset(
    f"{name}_"
    for name in (
        *("t", "transpose", "swapaxes", "swapdims", "squeeze", "unsqueeze", "as_strided"),
        *("resize", "resize_as", "set", "detach", "requires_grad"),
    )
)
_METADATA = {"shape", "dtype", "device", "ndim", "size", "dim", "numel"}
_OUR_PLACES = ("snncore.compiler.", "snncore.monitoring.", "snncore.ops.")
_LIBRARIES = ("torch", "snncore", "_operator", "builtins", "math")


def function_of(node: Node) -> Any:
    """The function that the node calls, or None."""
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    return node.target if node.op == "call_function" else None


def value_of(node: Any) -> Any:
    return node.meta.get(VALUE) if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(value_of(node), Tensor)


def is_symbolic(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


def is_tracked(node: Any) -> bool:
    """Whether it is a tensor that requires grad."""
    return bool(getattr(value_of(node), "requires_grad", False))


def gradient_path(node: Node) -> Iterator[Node]:
    """The node and each earlier one that its gradient may pass, from the last to the first."""
    behind = {node}
    for each in reversed(node.graph.nodes):
        if each in behind and getattr(value_of(each), "requires_grad", True):
            behind.update(each.all_input_nodes)
            yield each


def first(node: Node) -> Any:
    """The node's first argument, or None if that is not given by position."""
    return node.args[0] if node.args else None


def is_known(node: Node) -> bool:
    """Whether it runs only torch's code or ours. Any other code may do anything."""
    function = function_of(node)
    if namespace := getattr(function, "namespace", None):
        return namespace in ("aten", "snncore")
    module = getattr(function, "__module__", None) or ""
    return node.op != "call_function" or module.partition(".")[0] in _LIBRARIES


def is_ours(node: Node) -> bool:
    """Whether a pass has put it there. Each such function takes any layout, and draws nothing."""
    return str(getattr(function_of(node), "__module__", "")).startswith(_OUR_PLACES)


def reads_metadata(node: Node) -> bool:
    name = node.args[1] if node.target is getattr else node.target
    return node.op in ("call_method", "call_function") and name in _METADATA


def readers(node: Node) -> list[Node]:
    """The nodes that read its values."""
    return [user for user in node.users if not reads_metadata(user)]


def is_permuting(node: Node) -> bool:
    is_literal = node.all_input_nodes == [first(node)]
    return function_of(node) in functions.PERMUTING and is_literal


def is_rearranging(node: Any, *, any_dtype: bool = False) -> bool:
    """Whether it keeps each element of its first argument exactly once."""
    if not (isinstance(node, Node) and is_tensor(node) and is_tensor(first(node))):
        return False
    is_reshaping = function_of(node) in _RESHAPING
    is_same = any_dtype or value_of(node).dtype == value_of(first(node)).dtype
    return (is_reshaping or is_permuting(node)) and is_same


def is_cast(node: Node) -> bool:
    """Whether it changes at most a real tensor's dtype."""
    if function_of(node) not in functions.CASTING or not all(map(is_tensor, (node, first(node)))):
        return False
    x, y = value_of(first(node)), value_of(node)
    is_plain = len(node.args) <= 2 and {*node.kwargs} <= {"dtype", "device", "other"}
    return is_plain and x.device == y.device and x.is_floating_point() and y.is_floating_point()


def permutation(node: Node) -> list[int]:
    """For each axis of a permuting node, the axis of its argument."""
    probe = torch.empty(tuple(range(2, 2 + value_of(node).dim())), device="meta")
    return [size - 2 for size in function_of(node)(probe, *node.args[1:], **node.kwargs).shape]


def views_before(node: Node, *, any_dtype: bool = False, through: object = None) -> list[Node]:
    """The node and the rearrangements that lead to it, after the one that they start from.

    A call of `through` counts as one.
    """
    is_passed = through is not None and function_of(node) is through
    if not (is_passed or is_rearranging(node, any_dtype=any_dtype)):
        return [node]
    return [*views_before(first(node), any_dtype=any_dtype, through=through), node]


def are_equal(a: Any, b: Any) -> bool:
    """Whether two sizes are equal in every call that the graph serves."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # It takes a second.

    return statically_known_true(a == b)


def are_all_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(are_equal, a, b))


def are_alike(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.device) == (b.dtype, b.device) and are_all_equal(a.shape, b.shape)


def added(node: Any) -> tuple[Node, Node] | None:
    """The two terms, if it is a sum of two tensors of one shape and dtype."""
    if not isinstance(node, Node) or function_of(node) not in functions.ADDING or node.kwargs:
        return None
    terms: Any = node.args
    is_plain = len(terms) == 2 and all(map(is_tensor, terms)) and terms[0] is not terms[1]
    return terms if is_plain and are_alike(*map(value_of, terms)) else None


def add(graph: Graph, function: Callable[..., Any], *args: Any, value: Any) -> Node:
    """Inserts a call. `value` is a fake of its result, which is how later passes see shapes."""
    node = graph.call_function(function, args)
    node.meta[VALUE] = value
    return node


def item(node: Node, index: int) -> Node:
    """Inserts `node[index]`. A monitor's measurements have no fakes, since no pass reads them."""
    values = value_of(node)
    return add(node.graph, operator.getitem, node, index, value=values[index] if values else None)


def on_fakes(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls it, and hides what autograd saves from any checkpoint around the model."""
    with saved_tensors_hooks(Tensor.detach, itself), _torch.python_dispatcher():
        return function(*args, **kwargs)


def fake_like(value: Tensor, shape: Sequence[Any]) -> Tensor:
    return value.new_empty(shape).requires_grad_(value.requires_grad)


def another(value: Tensor) -> Tensor:
    """A fake that is like that one, and shares no memory with it."""
    return torch.empty_like(value).requires_grad_(value.requires_grad)


def retarget(node: Node, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    node.op, node.target, node.args, node.kwargs = "call_function", function, args, kwargs


def bound(function: Callable[..., Any], *fixed: Any) -> Callable[..., Any]:
    """A target with its first arguments built in. A node's own cannot be any object."""
    return functools.update_wrapper(functools.partial(function, *fixed), function)


def itself(x: Tensor) -> Tensor:
    return x


def unbound(node: Node) -> Any:
    """The function that the node calls, without the arguments that `bound` has built in."""
    return getattr(function := function_of(node), "func", function)


def copy_of(graph: Graph) -> Graph:
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def replace(node: Node, other: Node) -> None:
    node.replace_all_uses_with(other)
    node.graph.erase_node(node)


def layer_of(node: Node) -> str:
    """The path of the innermost module whose call the node comes from."""
    stack, report = node.meta.get("nn_module_stack", {}), findings.current_report()
    for identity in reversed(stack) if report else ():
        if path := report and report.paths.get(identity.partition("@")[0]):
            return path
    # Under torch.compile the model is unknown, and Dynamo's expression for the module must do.
    path = [*stack.values()][-1][0].partition("]")[2] if stack else ""
    for noise in ("._modules", "']", "]"):
        path = path.replace(noise, "")
    return path.replace("['", ".").replace("[", ".").lstrip(".") or place_of(node)


def place_of(node: Node) -> str:
    """The file and line of the user's code that the node comes from."""
    return _users_place(node)[0]


def line_of(node: Node) -> str | None:
    """The source of that line."""
    return _users_place(node)[1]


def _users_place(node: Node) -> tuple[str, str | None]:
    found = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    stack = [FrameSummary(file, int(line), "") for file, line in found]
    return findings.users_place(stack) if stack else (node.name, None)
