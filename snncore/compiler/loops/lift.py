"""Lifts each loop of a captured graph, and reports how it runs."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

import torch
from torch.fx import GraphModule, Node

from snncore import _torch
from snncore.compiler import findings, nodes
from snncore.compiler.loops import record
from snncore.compiler.loops.lifting import cycles
from snncore.compiler.loops.lifting.cycles import Part, Way
from snncore.compiler.loops.lifting.rolling import DIFFERENT
from snncore.compiler.loops.lifting.splicing import splice
from snncore.compiler.loops.record import Loop, Treatment, Unliftable

_log = logging.getLogger("snncore")


def lift_loops(module: GraphModule, refusal: str | None) -> None:
    """Changes the graph in place. If a loop's steps were skipped in vain, Dynamo starts again."""
    loops = record.captured_loops()
    skipped = [loop for loop in loops if loop.has_skipped]
    if refusal and skipped:
        record.refuse(skipped, Treatment.UNROLLED, refusal)
    rows, lifted = dict[Loop, findings.Finding](), set[Node]()
    # An outer loop comes ahead of those in it.
    for loop in [*skipped, *(each for each in loops if not each.has_skipped)]:
        present = {node for node in module.graph.nodes if node.op != "get_attr"}
        members = {node for step in loop.steps for node in step.nodes}
        steps = [[node for node in step.nodes if node in present] for step in loop.steps]
        if not loop.has_skipped and (len(steps) < 2 or not steps[-1] or lifted & members):
            continue
        try:
            if refusal:
                raise Unliftable(refusal)
            _check_unbroken([node for step in steps for node in step])
            with _modes_of(loop):
                rows[loop] = _lifted_row(loop, splice(module, loop, steps))
            lifted |= members
        except Unliftable as reason:
            _log.debug("The loop at %s is not lifted: %s", loop.place.name, reason)
            if loop.has_skipped:
                record.refuse([loop], Treatment.UNROLLED, reason)
            is_vague = str(reason) == DIFFERENT
            findings.note_loop(loop.place, (is_vague and loop.difference) or str(reason))
    for loop, row in rows.items():
        _log.info("The loop at %s is lifted: %s", row.name, row.text)
        findings.note_loop(loop.place, None)
        findings.note(row)
        if report := findings.current_report():
            report.later_steps[loop.place] = loop.horizon, loop.drift
    module.recompile()


@contextlib.contextmanager
def reporting_skips() -> Iterator[None]:
    """If the backend leaves the whole function to Python, that is each loop's reason."""
    try:
        yield
    except _torch.dynamo("exc:SkipFrame") as reason:
        for loop in record.captured_loops():
            findings.note_loop(loop.place, f"its function runs as Python, since {reason}")
        raise


def _check_unbroken(members: Sequence[Node]) -> None:
    """Lifting another loop may have put nodes among them."""
    node, inside = members[0], {*members}
    while node is not members[-1]:
        if (node := node.next) not in inside and node.op != "get_attr":
            raise Unliftable("it takes items from a list that a loop has grown. Stack that list")


@contextlib.contextmanager
def _modes_of(loop: Loop) -> Iterator[None]:
    with contextlib.ExitStack() as modes:
        modes.enter_context(loop.fake_mode)
        modes.enter_context(_torch.python_dispatcher())
        modes.enter_context(torch.set_grad_enabled(loop.grad_mode))
        for device in {"cpu", *loop.autocast, *["cuda"] * torch.is_autocast_enabled("cuda")}:
            dtype = loop.autocast.get(device)
            modes.enter_context(torch.autocast(device, dtype, dtype is not None, False))
        yield


def _lifted_row(loop: Loop, parts: Sequence[Part]) -> findings.Finding:
    kernels = [part for part in parts if part.way is Way.KERNEL and part.is_cyclic]
    text = f"`{loop.place.source}` runs a layer at a time. Kernels: {len(kernels)}"
    slow = [part for part in parts if part.way is Way.STEPWISE]
    for part in slow:
        culprits = [term for term in part.terms if not cycles.fits_a_kernel(term)]
        places = ", ".join(
            dict.fromkeys(f"{x.name} at {nodes.place_of(x.origin)}" for x in culprits)
        )
        text += (
            f". The cycle through {places} runs a step at a time. A kernel takes elementwise "
            "work, and one product of the last step's output with a square weight"
        )
    refusal = record.lessons().refusals.get(loop.site)
    if note := not loop.has_skipped and (refusal.reason if refusal else loop.difference):
        text += f". But each step is traced, and a new T is captured anew, since {note}"
    return findings.Finding("loop", loop.place.name, not slow, text)
