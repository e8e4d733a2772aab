"""The Dynamo backend: it runs the passes on each graph that is captured, and logs what they did."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule

from snncore import _torch
from snncore.backends.selection import ambient_preference
from snncore.compiler import nodes, synchronized
from snncore.compiler.cuda_graphs.plan import NotReplayable, plan_replay
from snncore.compiler.cuda_graphs.replayer import Replayer
from snncore.compiler.effects import Effects, label_memory
from snncore.compiler.passes import (
    attention,
    gradient_layout,
    in_place,
    kept_tensors,
    layout,
    norms,
    numbers,
    pools,
    repeats,
    scans,
    shortcuts,
    stems,
)
from snncore.compiler.passes.monitors import Monitors
from snncore.compiler.runnable import has_reentrant_checkpoint, runnable
from snncore.frontend.late_reads import watch_captured
from snncore.memory.saved import packed_spikes
from snncore.ops.conditions import must_run_plain
from snncore.runtime.autograd import call_before_backward

_log = logging.getLogger("snncore")
_Run = Callable[..., Any]


def backend(
    captured: GraphModule, inputs: Sequence[Any], options: dict[str, Any] | None = None
) -> _Run:
    """`torch.compile(model, backend="snncore")`. Its one option is "cuda_graphs"."""
    options = {"cuda_graphs": True, "channels_last": True, **(options or {})}
    if len(options) > 2 or not all(isinstance(value, bool) for value in options.values()):
        raise TypeError(f"the only option is 'cuda_graphs', True or False, but got {options}")
    if has_reentrant_checkpoint(captured):
        _torch.skip_frame("it has a reentrant checkpoint. Pass use_reentrant=False")
    watches = watch_captured(_torch.captured_code())
    _torch.guard_hooks()
    run = _compiled(captured, inputs, options["cuda_graphs"])
    checks = {*_torch.capture_notes()} - {None}  # Each neuron's `before_backward`.

    def checking(*given: Any) -> Any:
        # Dynamo may take a float that changes as an input, and keep the graph.
        watches[:] = now = [watch.renewed() for watch in watches]
        outputs = run(*given)
        for check in (*checks, *now):
            call_before_backward(check, outputs)
        return outputs

    return checking if checks or watches else run


backend.__name__ = _torch.OUR_BACKEND


def _compiled(captured: GraphModule, inputs: Sequence[Any], cuda_graphs: bool) -> _Run:
    for node in captured.graph.nodes:
        if node.target is synchronized.OP:
            node.target = synchronized.synchronized_batch_norm
        elif getattr(node.target, "__name__", None) == "_log_api_usage_once":
            captured.graph.erase_node(node)  # Building a layer leaves it, and it would bar fusion.
    graph = Graph()
    graph.output(graph.graph_copy(captured.graph, {}))
    if reason := _reason_to_leave(graph):
        _log.info("A graph runs as it is, since %s", reason)
        return runnable(captured, graph)
    monitors, check_divisors = Monitors(graph), numbers.divisor_check(graph)
    for line in _rewrite(graph, monitors):
        _log.info("%s", line)
    try:
        if cuda_graphs and monitors.replay_refusal:
            raise NotReplayable(monitors.replay_refusal)
        plan = plan_replay(captured, graph, inputs) if cuda_graphs else None
    except NotReplayable as refusal:
        plan = None
        _log.info("The graph runs without a CUDA graph, since %s", refusal)
    plain, rewritten = runnable(captured, captured.graph), runnable(captured, graph)

    def packing(*given: Any) -> Any:
        with packed_spikes():
            return rewritten(*given)

    fast = monitors.delivering(Replayer(packing, plan) if plan else packing)

    def run(*given: Any) -> Any:
        if check_divisors:
            check_divisors(*given)
        return (plain if must_run_plain() else fast)(*given)

    return run


def _reason_to_leave(graph: Graph) -> str | None:
    if _torch.FUSION.is_off():
        return "this torch lacks what the passes need"
    for node in graph.nodes:
        value, name = nodes.value_of(node), getattr(nodes.function_of(node), "__name__", "")
        if node.op == "placeholder" and value is None:
            return "it takes an object that is neither a tensor nor a number"
        if isinstance(value, Tensor) and not _torch.is_plain_fake(value):
            return f"{node.name} is a sparse or nested tensor, or one of a subclass"
        if name in nodes.CHANGING_METADATA:
            return f"it calls {name}, which changes a tensor's shape or history in place"
    preference = ambient_preference()
    is_guarded = _torch.guard_compiled_code(lambda: ambient_preference() == preference)
    return None if is_guarded else "torch cannot guard it on the choice of backend"


def _rewrite(graph: Graph, monitors: Monitors) -> Iterator[str]:
    label_memory(graph)
    counts = {"in-place operations made out of place": in_place.rewrite(graph)}
    counts["unread final states dropped"] = scans.rewrite(graph)
    counts["changing numbers made tensors"] = numbers.rewrite(graph)
    effects = Effects(graph)
    monitors.leave_returned_spikes(effects)
    counts["repeated images convolved once"] = repeats.rewrite(graph, effects)
    yield from norms.rewrite(graph, effects)
    counts["neurons that count their spikes"] = monitors.count_in_kernels(effects)
    counts["shortcuts added by their neuron"] = shortcuts.rewrite(graph, effects)
    counts["other max-poolings with no indices"] = pools.rewrite(graph)
    counts["products of attention with no copies"] = products = attention.rewrite(graph, effects)
    counts["first convolutions on patches"] = patched = stems.rewrite(graph)
    counts["convolutions channels-last"] = convolutions = layout.rewrite(graph, effects)
    if products or patched or convolutions:
        gradient_layout.rewrite(graph)
    counts["copies for a neuron to keep"] = kept_tensors.rewrite(graph, effects)
    monitors.add_outputs(effects)
    done = [f"{what}: {count}" for what, count in counts.items() if count]
    yield "; ".join(["The graph keeps its spikes as bits", *done])
