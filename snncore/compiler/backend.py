"""The Dynamo backend: it runs the passes on each captured graph, and arranges its replay."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule

from snncore import _torch
from snncore.backends.selection import ambient_preference
from snncore.compiler import (
    findings,
    graph_breaks,
    kept_bytes,
    nodes,
    pipeline,
    returned_inputs,
    synchronized,
)
from snncore.compiler.cuda_graphs.padded import PaddedReplayer, by_variety
from snncore.compiler.cuda_graphs.plan import NotReplayable, ReplayPlan, plan_replay
from snncore.compiler.cuda_graphs.replayer import Replayer
from snncore.compiler.effects import label_memory
from snncore.compiler.loops.lift import lift_loops, reporting_skips
from snncore.compiler.neuron_calls import note_neurons
from snncore.compiler.padding.splitting import causal_part
from snncore.compiler.passes import numbers
from snncore.compiler.passes.monitors import Monitors
from snncore.compiler.runnable import has_reentrant_checkpoint, may_change_unseen, runnable
from snncore.frontend.late_reads import watch_captured
from snncore.memory.saved import packed_spikes, packed_unwatched
from snncore.nn.layer import COMPANION
from snncore.ops.conditions import must_run_plain
from snncore.ops.statistics import synchronized_batch_norm
from snncore.runtime.autograd import call_before_backward

_log = logging.getLogger("snncore")
_Run = Callable[..., Any]


def backend(
    captured: GraphModule, inputs: Sequence[Any], options: dict[str, Any] | None = None
) -> _Run:
    """`torch.compile(model, backend="snncore")`, with options of `compile`."""
    options = options or {}
    is_known = {"cuda_graphs", "recompute"}.issuperset(options)
    if not (is_known and all(isinstance(value, bool) for value in options.values())):
        raise TypeError(
            f"the options are 'cuda_graphs' and 'recompute', each True or False, but got {options}"
        )
    return Backend(**options)(captured, inputs)


backend.__name__ = _torch.OUR_BACKEND


@dataclasses.dataclass(frozen=True)
class Backend:
    """The backend with its settings. Dynamo shares a function's graphs among equal backends."""

    cuda_graphs: bool = True
    channels_last: bool = True
    recompute: bool = False
    owner: object = None  # One that has an owner captures every function for itself.
    __name__ = _torch.OUR_BACKEND

    def __call__(self, captured: GraphModule, inputs: Sequence[Any]) -> _Run:
        graph_breaks.install()  # `torch.compile(backend="snncore")` comes here first.
        _torch.restart_unless_prepared()
        with reporting_skips():
            if has_reentrant_checkpoint(captured):
                _torch.skip_frame("it has a reentrant checkpoint. Pass use_reentrant=False")
            watches = watch_captured(_torch.captured_code())
        _torch.guard_hooks()
        _torch.drop_guards_on_own_code(COMPANION)  # Each converted neuron would add a hundred.
        run = self._compiled(captured, inputs)
        checks = {*_torch.capture_notes()} - {None}  # Each neuron's `before_backward`.

        def run_and_check(*given: Any) -> Any:
            # Dynamo may take a float that changes as an input, and keep the graph.
            watches[:] = now = [watch.renewed() for watch in watches]
            outputs = run(*given)
            for check in (*checks, *now):
                call_before_backward(check, outputs)
            return outputs

        return run_and_check

    @staticmethod
    def _prepare(captured: GraphModule) -> str | None:
        """Lifts the graph's loops. Returns the reason why no pass may change it, if any."""
        for node in captured.graph.nodes:
            if node.target is synchronized.OP:
                node.target = synchronized_batch_norm
            elif getattr(node.target, "__name__", None) == "_log_api_usage_once":
                captured.graph.erase_node(node)  # Building a layer leaves it. It would bar fusion.
        lift_loops(captured, reason := _reason_to_leave(captured.graph))
        return reason

    def _compiled(self, captured: GraphModule, inputs: Sequence[Any]) -> _Run:
        reason = self._prepare(captured)
        note_neurons(captured)
        with_inputs = returned_inputs.remove(captured.graph)
        if reason:
            _log.info("A graph runs as it is, since %s", reason)
            findings.note_replay(f"nothing in it is fused or replayed, since {reason}")
            return with_inputs(runnable(captured, nodes.copy_of(captured.graph)).forward)
        check_divisors = numbers.divisor_check(captured.graph)
        rewritten = _Rewritten(captured, self)
        replayed = self._replayed(rewritten, inputs)
        if (report := findings.current_report()) and report is self.owner:

            def explaining(*given: Any) -> Any:
                outputs = kept_bytes.measure(rewritten.module, given, report.kept)
                if isinstance(replayed, Replayer):
                    findings.note_replay(replayed.try_recording(given))
                return outputs

            fast = rewritten.monitors.delivering(explaining)
        else:
            fast = self._for_any_length(rewritten.monitors.delivering(replayed), captured, inputs)
        # These come last, since they change the graphs that the plan for a replay is made from.
        plain = runnable(captured, captured.graph).forward
        rewritten.finish()

        def run(*given: Any) -> Any:
            if check_divisors:
                check_divisors(*given)
            return (plain if must_run_plain() else fast)(*given)

        return with_inputs(run)

    def _replayed(self, rewritten: "_Rewritten", inputs: Sequence[Any]) -> _Run:
        """Runs it under a `Replayer`, or as it is where a CUDA graph cannot replay it."""
        if not self.cuda_graphs:
            findings.note_replay("the model is compiled with cuda_graphs=False. Leave that out")
            return rewritten.run
        try:
            plan = rewritten.plan(inputs)
        except NotReplayable as refusal:
            _log.info("The graph runs without a CUDA graph, since %s", refusal)
            findings.note_replay(str(refusal))
            return rewritten.run
        if plan is None:
            findings.note_replay("it is not on a GPU. Move the model and its input to one")
            return rewritten.run
        return Replayer(rewritten.run, plan)

    def _for_any_length(self, exact: _Run, captured: GraphModule, inputs: Sequence[Any]) -> _Run:
        """Once T has varied much, replays the graph's causal part on padded sequences."""
        if not self.cuda_graphs or pipeline.works_in_parts(self.recompute):
            return exact
        try:
            if (part := causal_part(captured, inputs)) is None:
                return exact
            rewritten = _Rewritten(part.module, self, "For lengths that vary, its causal part")
            plan = rewritten.plan(part.examples)
            assert plan is not None
            replayer = PaddedReplayer(rewritten.run, plan, part.padding)
        except NotReplayable as refusal:
            _log.info("Each T needs a CUDA graph of its own, since %s", refusal)
            return exact
        rewritten.finish()
        padded = runnable(captured, part.around(replayer)).forward
        return by_variety(exact, padded, part.place_of_steps)


class _Rewritten:
    """A copy of a graph, after the passes."""

    module: GraphModule

    def __init__(self, captured: GraphModule, settings: Backend, title: str = "The graph") -> None:
        self._captured, self._graph = captured, nodes.copy_of(captured.graph)
        label_memory(self._graph)
        self.monitors = Monitors(self._graph)
        passes = pipeline.passes(self.monitors, settings.channels_last, settings.recompute)
        done = [f"{name}: {count}" for name, run in passes.items() if (count := run(self._graph))]
        _log.info("%s", "; ".join([f"{title} keeps its spikes as bits", *done]))
        self._packed = packed_spikes if may_change_unseen(captured) else packed_unwatched

    def plan(self, inputs: Sequence[Any]) -> ReplayPlan | None:
        if self.monitors.replay_refusal:
            raise NotReplayable(self.monitors.replay_refusal)
        return plan_replay(self._captured, self._graph, inputs)

    def finish(self) -> None:
        """Makes it runnable. No plan can be made after that."""
        self.module = runnable(self._captured, self._graph)

    def run(self, *given: Any) -> Any:
        with self._packed():
            return self.module.forward(*given)


def _reason_to_leave(graph: Graph) -> str | None:
    if _torch.FUSION.is_off():
        return "this torch lacks what the passes need. Upgrade snncore"
    for node in graph.nodes:
        value, name = nodes.value_of(node), getattr(nodes.function_of(node), "__name__", "")
        if node.op == "placeholder" and value is None:
            return "it takes an object that is neither a tensor nor a number. Pass a tensor"
        if isinstance(value, Tensor) and not _torch.is_plain_fake(value):
            return f"{node.name} is a sparse or nested tensor, or one of a subclass. Make it dense"
        if name in nodes.CHANGING_METADATA:
            return (
                f"it calls {name}, which changes a tensor's shape or history in place. Write that "
                "out of place"
            )
    preference = ambient_preference()
    is_guarded = _torch.guard_compiled_code(lambda: ambient_preference() == preference)
    return None if is_guarded else "torch cannot guard it on the choice of backend. Upgrade snncore"
