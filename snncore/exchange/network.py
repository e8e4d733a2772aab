"""`Network`, the module that runs an imported graph. Pickles name it, and need no `nir`."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from snncore import _torch
from snncore.errors import SnnError, check_format
from snncore.exchange import state_dicts
from snncore.exchange.layers import Delay, SumPool2d
from snncore.nn import resetting
from snncore.nn.carrying import Carrier, for_pickle
from snncore.nn.history_layer import HistoryLayer
from snncore.nn.hooked_steps import has_hooks
from snncore.nn.neuron import Neuron
from snncore.runtime.fx import as_leaf
from snncore.runtime.onnx import is_exporting_onnx, warn_of_fixed_length
from snncore.runtime.op_call import is_stored

Shape = tuple[int, ...]  # Without time and batch.
# A layer's key, the shape that it takes, and the keys whose sum it gets: those of the same time
# step, and those of the one before. Keys of inputs have no layer.
Wire = tuple[str, Shape, tuple[str, ...], tuple[str, ...]]
Stage = tuple[Wire, ...]  # One layer, or all those of a cycle.

# Of pickles and state dicts. Version 2 adds `SumPool2d`, the extra state, and starts at rest.
_VERSION = 2
_ONE_BATCH_AXIS = (nn.Conv1d, nn.Conv2d, nn.AvgPool2d)
# A node with one of these names keeps it, and hides the network's own member.
OPEN_NAMES = {"forward_step", "reset", "detach", "carried_state"}


def without_leading_ones(shape: Iterable[int]) -> Shape:
    """Drops a shape's leading ones, since some tools write a batch of 1 into each shape."""
    sizes = tuple(shape)
    return without_leading_ones(sizes[1:]) if sizes[:1] == (1,) else sizes


def total(parts: Iterable[Tensor], shape: Shape) -> Tensor:
    shaped = [x if x.dim() == 2 + len(shape) else x.reshape(*x.shape[:2], *shape) for x in parts]
    return functools.reduce(operator.add, shaped)


def apply(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if not isinstance(layer, _ONE_BATCH_AXIS):
        return layer(x)
    output: Tensor = layer(x.flatten(0, 1)).unflatten(0, x.shape[:2])
    return output


def is_cycle(stage: Stage) -> bool:
    return any([earlier for *_, earlier in stage])  # noqa: C419 - Dynamo needs the list.


def _unless_a_node(member: Any) -> Any:
    """Makes a method or a property of `Network` give way to a node of the same name."""
    name = getattr(member, "fget", member).__name__

    def get(network: nn.Module) -> Any:
        nodes = _torch.own_children(network)
        return nodes[name] if name in nodes else member.__get__(network)

    return property(get, doc=member.__doc__)


class Network(Carrier):
    """Runs a NIR graph, from a `[T, batch, ...]` for each Input node to one for each Output.

    In a stream each layer carries its own state. The network carries what the delayed edges of
    its stepwise cycles hold: the last output of each edge's source, under that source's key.
    """

    _version = _VERSION  # torch writes it into a state dict.
    carried_state = _unless_a_node(Carrier.carried_state)

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        inputs: Mapping[str, Shape],
        stages: Sequence[Stage],
        outputs: Sequence[Wire],
        resting: Sequence[str],
    ) -> None:
        """`resting` has the keys of the neurons whose node states no start, and so is at rest."""
        super().__init__()
        self._resting, self._carried = tuple(resting), {}
        self._inputs, self._stages, self._outputs = dict(inputs), tuple(stages), tuple(outputs)
        for key, layer in layers.items():
            setattr(self, key, layer)
        readers = enumerate((*stages, outputs))
        self._last_reader = {key: at for at, stage in readers for wire in stage for key in wire[2]}

    def forward(self, *inputs: Tensor) -> Any:
        """Return the output, or a tuple of several."""
        if inputs and isinstance(inputs[0], Proxy):
            return as_leaf(Network.forward, self, inputs[0])(*inputs[1:])
        self._check(inputs)
        self._prepare_delays()
        if not (any([*map(is_cycle, self._stages)]) and self._is_streaming()):
            return self._run(inputs, functools.partial(self._step_through, {}))
        edges = {key: _as_step(last, inputs[0]) for key, last in self._with_carried({}).items()}
        outputs = self._run(inputs, functools.partial(self._step_through, edges))
        # Copies, since a layer may return a view of the input, which the caller may then change.
        self._carry_named({key: step[0].clone() for key, step in edges.items()})
        return outputs

    @_unless_a_node
    def forward_step(self, *inputs: Tensor) -> Any:
        """Take one time step of a stream, on inputs that have no time axis."""
        self._prepare_delays()
        if not self._is_streaming():
            raise SnnError(
                "forward_step goes on from the state of the last step, but this network carries "
                "none. Make its neurons stateful."
            )
        outputs = self(*[x.unsqueeze(0) for x in inputs])
        return tuple([x[0] for x in outputs]) if isinstance(outputs, tuple) else outputs[0]

    @_unless_a_node
    def reset(self, mask: Tensor | None = None) -> None:
        """Return the network and its layers to rest, as `snncore.reset` does."""
        resetting.reset(self, mask)

    @_unless_a_node
    def detach(self) -> None:
        """Keep what it and its layers carry, but let no gradient flow back into earlier calls."""
        Carrier.detach(self)
        for layer in self.modules():
            if isinstance(layer, Carrier) and layer is not self:
                layer.detach()

    def _forget(self) -> None:
        """Resets only the edges, since `snncore.reset` reaches each layer too."""
        Carrier.reset(self)

    def _prepare_masked_reset(self, mask: Tensor) -> Callable[[], None]:
        self._check_mask(mask)
        return functools.partial(Carrier.reset, self, mask)

    def _is_streaming(self) -> bool:
        return self._has_stateful(Neuron) or self._has_stateful(HistoryLayer)

    def _has_stateful(self, cls: type[Carrier]) -> bool:
        return any([isinstance(m, cls) and m.stateful for m in self.modules()])  # noqa: C419

    def _prepare_delays(self) -> None:
        """Makes the delays carry their inputs for as long as a neuron carries its state."""
        streams = self._has_stateful(Neuron)
        for layer in self.children():
            if isinstance(layer, Delay) and layer._is_in_a_stream != streams:
                layer._is_in_a_stream = streams

    def _run(self, inputs: Sequence[Any], run_cycle: Callable[..., dict[str, Any]]) -> Any:
        values = dict(zip(self._inputs, inputs, strict=True))
        for at, stage in enumerate(self._stages):
            if is_cycle(stage):
                values.update(run_cycle(stage, values))
            else:
                key, shape, sources, _ = stage[0]
                values[key] = apply(getattr(self, key), total([values[s] for s in sources], shape))
            values = {key: x for key, x in values.items() if self._last_reader.get(key, 0) > at}
        outputs = [total([values[s] for s in now], shape) for _, shape, now, _ in self._outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _step_through(
        self, edges: dict[str, Tensor], stage: Stage, values: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Runs a cycle from what its delayed `edges` hold, and leaves their last values there."""
        for key, *_ in stage:
            _check_hooks(key, getattr(self, key))
        if is_exporting_onnx():
            warn_of_fixed_length("a cycle of the imported graph takes one step at a time.")
        outside = {s: values[s].split(1) for wire in stage for s in wire[2] if s in values}
        series: dict[str, list[Tensor]] = {key: [] for key, *_ in stage}
        states: dict[str, Any] = {}
        first = next(iter(outside.values()))
        for t, like in enumerate(first):
            for key, shape, now, earlier in stage:
                parts = [outside[s][t] if s in outside else series[s][t] for s in now]
                parts += [edges[s] for s in earlier if s in edges]
                x = total(parts, shape) if parts else like.new_zeros(*like.shape[:2], *shape)
                output, states[key] = _take_step(getattr(self, key), x, states.get(key))
                series[key].append(output)
            edges.update({s: series[s][t] for wire in stage for s in wire[3]})
        return {key: torch.cat(outputs) for key, outputs in series.items()}

    @_torch.outside_jit_trace
    def _check(self, inputs: Sequence[Tensor]) -> None:
        if len(inputs) != len(self._inputs) or not all([isinstance(x, Tensor) for x in inputs]):  # noqa: C419
            raise TypeError(
                f"this network takes one tensor for each of {list(self._inputs)}, but got "
                f"{[type(x).__name__ for x in inputs]}"
            )
        for (key, shape), x in zip(self._inputs.items(), inputs, strict=True):
            fits = without_leading_ones(x.shape[2:]) == without_leading_ones(shape)
            if x.dim() < 2 or not fits or x.shape[:2] != inputs[0].shape[:2]:
                raise ValueError(
                    f"{key} must have the shape [{', '.join(['T', 'batch', *map(str, shape)])}], "
                    f"but got {list(x.shape)}"
                )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Converts all but the neurons' constants, which keep 32 bits: in 16, 0.999 would be 1."""
        kept = {id(b): b for m in self.modules() if isinstance(m, Neuron) for b in m.buffers()}

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return (
                tensor.to(result.device) if id(tensor) in kept and result.itemsize < 4 else result
            )

        super()._apply(convert, recurse)
        return self

    def get_extra_state(self) -> Tensor:
        """Return the neurons' constants that are numbers, for the state dict."""
        return state_dicts.table_of(self)

    def set_extra_state(self, state: Tensor) -> None:
        """Load what `get_extra_state` returned."""
        state_dicts.load_table(self, state)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any
    ) -> None:
        version = metadata.get("version", 1)
        check_format("this imported network's state dict was saved", version, _VERSION)
        if version == 1:
            state_dicts.upgrade(self, state_dict, prefix, self._resting)
        state_dicts.make_room(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, metadata, *others)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _VERSION, "module": for_pickle(self, super().__getstate__())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("this imported network was saved", state["version"], _VERSION)
        super().__setstate__({"_carried": {}} | state["module"])
        if state["version"] == 1:
            self._resting = ()  # It already has the starts of format 1.
            for layer in self.children():
                if type(layer) is nn.AvgPool2d and layer.divisor_override == 1:
                    layer.__class__ = SumPool2d


def _as_step(carried: Any, x: Tensor) -> Tensor:
    """A carried value as a sequence of one step. It must have the batch and the device of `x`."""
    if carried.shape[0] != x.shape[1] or carried.device != x.device:
        raise ValueError(
            f"this network carries a batch of {carried.shape[0]} on {carried.device} from its last "
            f"call, but got one of {x.shape[1]} on {x.device}. Call snncore.reset(model) between "
            "sequences."
        )
    return torch.unsqueeze(carried, 0)


def _check_hooks(key: str, layer: nn.Module) -> None:
    """Refuses a hook that a stepwise cycle would skip, or would call on another input."""
    if isinstance(layer, Neuron | Delay) and has_hooks(layer):
        raise SnnError(
            f"{key} is in a cycle that takes one step at a time, which cannot run its hooks. "
            "Register them on the layer that reads its output."
        )


def _take_step(layer: nn.Module, x: Tensor, state: Any) -> tuple[Tensor, Any]:
    if isinstance(layer, Neuron):
        result = layer.scan(x, state)
        return result.spikes, result.state
    if isinstance(layer, Delay) and not layer.stateful:
        history = x if state is None else torch.cat([state, x])
        # An exporter cannot read the longest delay, and unrolls the whole sequence anyway.
        kept = history if is_stored() else history[-1 - int(layer.steps.max()) :]
        return layer(history)[-1:], kept
    return apply(layer, x), None
