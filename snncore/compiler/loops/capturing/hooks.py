"""Puts our handlers around those that Dynamo has for Python's instructions."""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

from snncore.backends.selection import Preference
from snncore.compiler import findings, frames
from snncore.compiler.idioms import wrapping
from snncore.compiler.loops import record
from snncore.compiler.loops.capturing import counters, iterables, lengths, lists, variables
from snncore.compiler.loops.capturing.counters import Handler
from snncore.compiler.loops.capturing.running import BROKEN, RunningLoop
from snncore.compiler.loops.record import Refusal, Treatment
from snncore.ops.block import NO_KERNELS

_Wrapper = Callable[[Handler, Any, Any], None]


def install() -> None:
    """For any other backend, Dynamo does what it did."""
    lengths.install()
    jumps = [name for name in dis.opmap if name.startswith("POP_JUMP") and "NONE" not in name]
    wrappers: list[tuple[str, _Wrapper]] = [
        ("GET_ITER", _get_iterator),
        ("FOR_ITER", _next_step),
        ("BINARY_SUBSCR", lists.last_item),
        ("BINARY_SUBSCR", counters.subscript),
        ("STORE_SUBSCR", counters.subscript),
        ("BINARY_OP", counters.arithmetic),
        ("BINARY_OP", lists.extended),
        ("COMPARE_OP", counters.comparison),
        *itertools.product((*jumps, "UNARY_NOT", "TO_BOOL"), (counters.truth, lists.truth)),
    ]
    for name, wrapper in wrappers:
        wrapping.around_instructions([name], functools.partial(_in_own_graph, wrapper))
    wrapping.around_method("symbolic_convert:InstructionTranslatorBase", "call_function", _call)
    wrapping.around_method("side_effects:SideEffects", "load_attr", _load)
    wrapping.around_method("variables.lists:ListVariable", "as_python_constant", lists.as_constant)


def check_break(frame: Any) -> None:
    """No graph can hand one of our iterators on to the next, so it must be Dynamo's own."""
    held = [
        variables.deferred_of(each) for caller in frames.callers(frame) for each in caller.stack
    ]
    if loops := [each.loop for each in held if isinstance(each, RunningLoop) and each.loop]:
        record.refuse(loops, Treatment.IGNORED, BROKEN)


def _is_ours(frame: Any) -> bool:
    """A checkpoint or an autograd.Function has a graph of its own, and a generator may pause."""
    return wrapping.is_outermost(frame) and not frame.f_code.co_flags & inspect.CO_GENERATOR


def _in_own_graph(wrapper: _Wrapper, original: Handler, frame: Any, instruction: Any) -> None:
    if _is_ours(frame):
        return wrapper(original, frame, instruction)
    return original(frame, instruction)


def _call(original: Any, frame: Any, function: Any, args: list[Any], kwargs: Any) -> Any:
    for follow in (iterables, lists, counters) if _is_ours(frame) else ():
        if (result := follow.from_call(frame, function, args, kwargs)) is not None:
            return frame.push(result.as_variable() if follow is iterables else result)
    return original(frame, function, args, kwargs)


def _load(original: Any, effects: Any, owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Dynamo would look at a counter that it only passes on, as from a closure's cell."""
    stored = effects.store_attr_mutations.get(owner, {}).get(name)
    if stored is not None and counters.counter_of(stored):
        return stored
    return original(effects, owner, name, *args, **kwargs)


def _get_iterator(original: Handler, frame: Any, instruction: Any) -> None:
    if iterable := iterables.iterable_of(frame, frame.stack[-1]):
        frame.stack[-1] = RunningLoop(iterable).as_variable()
    elif not isinstance(variables.deferred_of(frame.stack[-1]), RunningLoop):
        original(frame, instruction)


def _next_step(original: Handler, frame: Any, instruction: Any) -> None:
    running = variables.deferred_of(frame.stack[-1])
    if not isinstance(running, RunningLoop):
        return original(frame, instruction)
    if not running.loop:
        site, place = (frame.f_code, instruction.offset), frames.loop_place(frame, instruction)
        refusal = record.lessons().refusals.get(site)
        if Preference.current().names == ["reference"]:
            refusal = Refusal(Treatment.IGNORED, NO_KERNELS)
        if refusal and refusal.treatment is Treatment.IGNORED:
            findings.note_loop(place, refusal.reason)
            return original(frame, instruction)
        running.start(frame, site, place, may_skip=refusal is None)
    if (item := running.next(frame)) is not None:
        return frame.push(item)  # type: ignore[no-any-return]
    frame.stack[-1] = variables.traced_call(frame, iter, ())
    return original(frame, instruction)
