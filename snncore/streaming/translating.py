"""Runs a captured graph on the example, and builds the graph of one step beside it.

Each node's value is a constant, a `Signal`, a list of those, or a `Refusal`.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from snncore import _torch
from snncore.compiler import findings, functions, nodes
from snncore.compiler.cuda_graphs.draws import draw
from snncore.compiler.effects import written_by
from snncore.compiler.loops.lifting.stepwise import run_steps
from snncore.nn.layer import companion_of
from snncore.streaming.calls import Call, carried, on_each_step
from snncore.streaming.doubts import Doubt, doubt_of
from snncore.streaming.layers import layer_of
from snncore.streaming.shifts import shifted
from snncore.streaming.signals import Refusal, Signal, Time, is_series, leaves, mapped
from snncore.streaming.step import Builder, Step

# These read only the shape, dtype and device of any argument but the first.
_LIKE_ANOTHER = functions.named("to", "type_as", "expand_as", "view_as", "reshape_as")
_ON_METADATA = functions.LIKE | functions.named("new_tensor", "is_floating_point", "is_contiguous")
_FROM_SIZES = functions.named("rand", "randn")
_FILLING = functions.named("rand_like", "randn_like", "uniform_", "normal_")


class Translation:
    """`results` are the graph's outputs for the `inputs`, among which the example should be."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any], example: Tensor) -> None:
        self._build, self._time = Builder(example), Time(0, len(example))
        self._real: dict[Node, Any] = {}
        self._values: dict[Node, Any] = {}
        self.doubts: list[Doubt] = []
        self.has_input, given = any(each is example for each in inputs), iter(inputs)
        x = self._build.add(Tensor.unsqueeze, self._build.input, 0)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                self._real[node] = real = next(given)
                self._values[node] = Signal(x, real, self._time, 0, 1) if real is example else real
            elif node.op == "get_attr":
                self._real[node] = self._values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "output":
                self.results = map_arg(nodes.first(node), self._real.__getitem__)
            else:
                self._run(node)
        self.missing_steps = self._build.missing_steps

    def step(self, returned: Any) -> Step:
        """`returned` is the model's own result, whose tensors must be among the `results`."""
        parts, form = _torch.tree_flatten(returned)
        outputs = [self._output(each) for each in parts if isinstance(each, Tensor)]
        if not outputs:
            raise Refusal("it returns no tensor. Return its output at each step.")
        others = [... if isinstance(each, Tensor) else each for each in parts]

        def structure(found: Sequence[Tensor]) -> Any:
            rest = iter(found)
            return form.unflatten([next(rest) if each is ... else each for each in others])

        return self._build.finish(outputs, None if isinstance(returned, Tensor) else structure)

    def _output(self, tensor: Tensor) -> Signal:
        node = next((node for node in reversed(self._real) if self._real[node] is tensor), None)
        value = node and self._values[node]
        if isinstance(value, Refusal):
            raise value
        if node is None or not isinstance(value, Signal):
            raise Refusal("it returns a tensor that does not depend on its input. Leave that out.")
        time = value.time
        if time is None or not time.is_bare(tensor) or time.length != self._time.length:
            text = (
                f"leads to a result of the shape {list(tensor.shape)}, which lacks an axis of "
                "T steps. Return the whole sequence, and reduce the stream's outputs."
            )
            raise _refusal(self._picking(node), text)
        if value.start > 0:
            raise _refusal(self._picking(node), "reads a later step, which a stream never has.")
        return self._build.starting_at(0, value, "output.")

    def _picking(self, node: Node) -> Node:
        """The node that has picked the steps which this one is computed from."""
        own = [(each.start, each.time is None) for each in leaves(self._values[node], Signal)]
        for earlier in node.all_input_nodes if own[:1] != [(0, False)] else ():
            found = leaves(self._values[earlier], Signal)
            if any((each.start, each.time is None) in own for each in found):
                return self._picking(earlier)
        return node

    def _run(self, node: Node) -> None:
        if nodes.unbound(node) is draw:  # A stream's tape sees to each draw itself.
            nodes.retarget(node, node.target.args[0], *node.args, **node.kwargs)  # type: ignore[union-attr]
        function, real = nodes.function_of(node), self._real
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        is_varying = bool(leaves((args, kwargs), Signal | Refusal))
        is_varying = is_varying or functions.may_draw(function)
        targets = written_by(node) if nodes.is_known(node) else []
        if is_varying and targets[:1] == [*node.args[:1]] != []:  # Signals keep their example.
            function = functools.partial(_on_a_copy, function)
        elif targets:
            self._build.forget_constants()
        given, named = map_arg((node.args, node.kwargs), real.__getitem__)
        before, real[node] = _generators(), (whole := function(*given, **named))
        draws = not torch.equal(before, _generators()) or kwargs.get("generator") is not None
        steps = self._time.length
        if doubt := doubt_of(
            nodes.function_of(node), given, whole, steps, is_constant=not is_varying
        ):
            self.doubts.append(doubt._replace(text=str(_refusal(node, doubt.text))))
        if nodes.unbound(node) in _LIKE_ANOTHER:
            args, kwargs = (args[0], *given[1:]), named
        try:
            call = Call(_in_this_mode(function, self._build.device), args, kwargs, whole, draws)
            value = self._translate(node, call)
        except Refusal as refusal:
            is_passed_on = refusal in leaves((args, kwargs), Refusal)
            value = refusal if is_passed_on else _refusal(node, refusal)
        self._values[node] = value
        for target in targets if is_varying else ():
            self._note_change(node, target)

    def _note_change(self, node: Node, target: Node) -> None:
        old, text = self._real[target], "changes a tensor that has a view. Write that out of place."
        for other, real in self._real.items():
            if real is old and target is nodes.first(node):
                self._real[other], self._values[other] = self._real[node], self._values[node]
            elif any(_torch.share_memory(each, old) for each in leaves(real, Tensor)):
                self._values[other] = _refusal(node, text)

    def _translate(self, node: Node, call: Call) -> Any:
        build, function, (_, args, kwargs, whole, draws) = (
            self._build,
            nodes.function_of(node),
            call,
        )
        if nodes.reads_metadata(node) or (function in _ON_METADATA and not draws):
            return whole
        if function is operator.getitem and type(args[0]) in (list, tuple):
            return args[0][args[1]]
        name, states = _names(node)
        layer = layer_of(node, args, kwargs, whole, states)
        if layer and function is run_steps:  # Its step has the model's own calls.
            layer = layer._replace(advance=_in_this_mode(layer.advance, build.device))
        for refusal in leaves(layer[:3] if layer else (args, kwargs), Refusal):
            raise refusal
        if layer and any(map(is_series, layer.inputs)):
            outputs = carried(
                build, name, layer._replace(draws=layer.draws or draws), leaves(whole, Tensor)
            )
            last = _refusal(node, "gives the state after the last step. Use the stream's `state`.")
            if outputs[0].start + len(outputs[0].whole) >= self._time.length:
                del outputs[layer.series :]
            return outputs[0] if isinstance(whole, Tensor) else [*outputs, *[last] * len(whole)]
        for refusal in leaves((args, kwargs), Refusal):
            raise refusal
        if not leaves((args, kwargs), Signal):
            return self._drawn(function, call) if draws else whole
        found = shifted(build, name, function, args, kwargs, whole)
        return on_each_step(build, name, node, call) if found is None else found

    def _drawn(self, function: Any, call: Call) -> Signal:
        """A draw that is no series is made in the first step, and then holds."""
        whole, build, (x, *others) = call.whole, self._build, call.args or [None]
        if not isinstance(whole, Tensor):
            raise Refusal("draws several tensors at once. Draw as torch.rand_like(x) does.")
        has_steps = whole.dim() > 1 and whole.shape[:2] == (self._time.length, build.batch)
        if has_steps and x is not None and function in _FROM_SIZES:
            args = [(1, *whole.shape[1:])]
        elif has_steps := has_steps and function in _FILLING:
            args = [x[:1], *others]
        else:
            args = call.args
        given, named = mapped(build.constant, args), mapped(build.constant, call.kwargs)
        build.drawing.add(node := build.add(call.function, *given, **named))
        if has_steps:
            return Signal(node, whole, self._time, 0, 1)
        return Signal(node, whole, None, 0, 0 if whole.shape[:1] == (build.batch,) else None)


def _refusal(node: Node, text: object) -> Refusal:
    name = getattr(nodes.function_of(node), "__name__", node.name).partition(".")[0]
    line = f", in `{line}`," if (line := nodes.line_of(node)) else ""
    return Refusal(f"{name} at {nodes.place_of(node)}{line} {text}")


def _on_a_copy(function: Callable[..., Any], target: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    function(target := target.clone(), *args, **kwargs)
    return target


def _generators() -> Tensor:
    states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return torch.cat([torch.get_rng_state(), *states])


def _in_this_mode(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """The step has no nodes that switch autocast."""
    if not torch.is_autocast_enabled(device.type):
        return function
    dtype = torch.get_autocast_dtype(device.type)

    def narrowed(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device.type, dtype, cache_enabled=False):
            return function(*args, **kwargs)

    return narrowed


def _names(node: Node) -> tuple[str, Sequence[str]]:
    """The path of the node's module, and what that calls its states."""
    report, path = findings.current_report(), nodes.layer_of(node)
    assert report is not None
    module, prefix = report.model, ""
    with contextlib.suppress(AttributeError):  # It is a place in the source.
        module, prefix = module.get_submodule(path), f"{path}."
    layer = companion_of(getattr(module, "neuron", module))
    traced = getattr(vars(layer).get("_trace"), "states", ())
    return prefix, [*vars(layer).get("_initial", traced)]
