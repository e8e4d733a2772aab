"""Makes a graph break cost only the fusions that span it.

By default Dynamo ends its graph at the outermost call that leads to a break, and gives up a whole
function if that call is in a loop, as every layer of an `nn.Sequential` is. Here it stops at the
break itself, and goes on in the middle of each loop. A break that only the first call meets is then
also guarded by the flag that leads to it, so the second call gets a whole graph.
"""

import functools
import logging
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn

from snncore import _torch
from snncore.compiler import copied_loops, findings, frames, whole_functions
from snncore.compiler.idioms import table
from snncore.compiler.loops.capturing.variables import traced_call

# The graphs that start at one place and break inside a loop. Dynamo's own limit is 32.
_MAX_CAPTURES = 24
# Dynamo's names for the iterators that run no code of the user's.
_PLAIN_ITERATOR = re.compile(r"(List|Tuple|Range|Dict\w*)Iterator(Variable)?|ZipVariable")
_TORCH = os.path.dirname(torch.__file__) + os.sep
_CONTAINERS = ("ListVariable", "ConstDictVariable", "SetVariable", "DequeVariable")
# Dynamo's classes for a method, in older and newer versions, with the field for its name.
_METHODS = {"GetAttrVariable": "name", "CallMethodVariable": "method_name"}
_BRANCH = "Python branches on a tensor's value"
_log = logging.getLogger("snncore")
_captures = weakref.WeakKeyDictionary[CodeType, int]()


@functools.cache
def settings() -> dict[str, bool]:
    """Returns Dynamo's settings for this. A torch before 2.11 keeps its own way."""
    install()
    return {"nested_graph_breaks": True} if _torch.is_at_least("2.11") else {}


@functools.cache
def install() -> None:
    """Wraps some of Dynamo's methods. For any other backend they do what they did."""
    whole_functions.install()
    copied_loops.install()
    table.install()
    # It imports Dynamo, which takes seconds.
    from snncore.compiler.loops.capturing import hooks

    if _torch.is_at_least("2.11"):
        hooks.install()
    tracers = _torch.dynamo("symbolic_convert:InstructionTranslatorBase")
    graphs = _torch.dynamo("output_graph:OutputGraph")
    is_in_a_loop, end_graph = tracers.maybe_has_backedge, graphs.compile_subgraph

    def must_give_up(frame: Any) -> bool:
        if not is_in_a_loop(frame):
            return False
        if not _torch.compiles_for_us():
            return True
        hooks.check_break(frame)
        if _can_resume(frame):
            return False
        _report(frame, sys.exception(), is_resumed=False)
        return True

    def end_our_graph(graph: Any, frame: Any, *args: Any, reason: Any, **kwargs: Any) -> Any:
        copied_loops.check_last_change(graph)
        if reason.graph_break and _torch.compiles_for_us():
            hooks.check_break(frame)
            _report(frame, reason, is_resumed=True)
            if _is_on():
                _prepare_methods(frame)
            if is_in_a_loop(frame) and _can_resume(frame):
                _prepare_loops(frame)
        return end_graph(graph, frame, *args, reason=reason, **kwargs)

    tracers.maybe_has_backedge, graphs.compile_subgraph = must_give_up, end_our_graph


def _is_on() -> bool:
    return _torch.is_at_least("2.11") and _torch.dynamo("config").nested_graph_breaks


def _can_resume(frame: Any) -> bool:
    """Whether the next graph can take over every running loop, with nothing told apart."""
    earlier = _captures.get(frame.output.root_tx.f_code, 0)
    # A loop over time that breaks at each step would take a capture for each.
    is_long = earlier and any(_steps_left(each) > _MAX_CAPTURES for each in _on_stacks(frame))
    if not _is_on() or earlier >= _MAX_CAPTURES or is_long:
        return False
    mutables = frames.mutables(frame)
    named = [
        variable.unwrap()
        for caller in frames.callers(frame)
        for name, variable in caller.symbolic_locals.items()
        if not name.startswith((".", "___stack", "__nested"))  # Python's and Dynamo's own.
    ]
    for owner, at in frames.loops(frame):
        iterator = owner.stack[at].unwrap()
        parts = frames.iterators_in(iterator)
        if any(part is variable for part in parts for variable in named):
            return False
        if any(map(_is_a_given_tuple_iterator, parts)):
            return False
        if not all(map(_runs_no_user_code, parts)):
            return False
        if _own_list(iterator, mutables) is None and _may_change(parts, mutables):
            return False
    return True


def _is_a_given_tuple_iterator(iterator: Any) -> bool:
    """Dynamo would advance such an input of the graph before it has read the items we take."""
    is_given = type(iterator.mutation_type).__name__.endswith("Existing")
    return is_given and type(iterator).__name__ == "TupleIteratorVariable"


def _runs_no_user_code(iterator: Any) -> bool:
    if frames.is_generator(iterator):
        return bool(iterator.get_code().co_filename.startswith(_TORCH))
    return bool(_PLAIN_ITERATOR.fullmatch(type(iterator).__name__))


def _may_change(iterators: list[Any], mutables: list[Any]) -> bool:
    """Whether their items cannot be read ahead, since the loop's body may change a list of data."""
    return not all(map(_has_layer, copied_loops.changeable_entries(iterators, mutables)))


def _own_list(iterator: Any, mutables: list[Any]) -> Any:
    """The list that the iterator goes through directly, or None."""
    lists = (each for each in mutables if type(each).__name__ == "ListVariable")
    return next((each for each in lists if each.items is vars(iterator).get("items")), None)


def _has_layer(item: Any) -> bool:
    kinds = ("NNModuleVariable", "TupleVariable")
    is_module = type(item := item.realize()).__name__.endswith(kinds[0])
    return is_module or (
        type(item).__name__.endswith(kinds[1]) and any(map(_has_layer, item.items))
    )


def _on_stacks(frame: Any) -> list[Any]:
    return [each.realize() for caller in frames.callers(frame) for each in caller.stack]


def _steps_left(variable: Any) -> int:
    """How often a loop that an earlier graph has handed over has yet to run, unless over layers."""
    if isinstance(iterator := vars(variable).get("value"), _ListIterator):
        items = iterator.items[iterator.index :] if vars(iterator) else []  # Or Dynamo made it now.
        return 0 if any(map(_is_layer, items[:1])) else len(items)
    return int(vars(variable).get("len", 0)) if frames.is_iterator(variable) else 0


def _is_layer(item: Any) -> bool:
    return isinstance(item, nn.Module) or (type(item) is tuple and any(map(_is_layer, item)))


def _prepare_loops(frame: Any) -> None:
    """Replaces each loop's iterator with one that Dynamo can hand from one graph to the next."""
    code, mutables = frame.output.root_tx.f_code, frames.mutables(frame)
    _captures[code] = _captures.get(code, 0) + 1
    for owner, at in [*frames.loops(frame)]:
        iterator = (stack := owner.stack)[at].unwrap()
        if (whole := _own_list(iterator, mutables)) is not None:
            stack[at] = _traced_call(frame, _continued, whole, iterator.index)
        elif type(iterator).__name__ != "RangeIteratorVariable":
            stack[at] = _traced_call(frame, _read_ahead, iterator)
        if ".0" in owner.symbolic_locals:  # A comprehension also has its iterator as an argument.
            owner.symbolic_locals[".0"] = _traced_call(frame, tuple)


def _prepare_methods(frame: Any) -> None:
    """Replaces each waiting method of a container, as in `outputs.append(block(x))`.

    Dynamo would guard on that object's identity, and so capture the next graph at every call.
    """
    for caller in frames.callers(frame):
        for at, method in enumerate(each.unwrap() for each in caller.stack):
            field = _METHODS.get(type(method).__name__)
            if field and type(method.obj).__name__ in _CONTAINERS:
                caller.stack[at] = _traced_call(frame, _method, method.obj, getattr(method, field))


def _traced_call(frame: Any, function: Callable[..., Any], *args: Any) -> Any:
    # Dynamo checks each call against its earlier attempt, which went on past the break.
    del frame.speculation_log.entries[frame.speculation_log.index :]
    return traced_call(frame, function, *args)


# What Dynamo traces in those calls.


def _method(container: Any, name: str) -> Callable[..., Any]:
    return functools.partial(_call_method, container, name)


def _call_method(container: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(container, name)(*args, **kwargs)


def _read_ahead(iterator: Iterator[Any]) -> Iterator[Any]:
    return _ListIterator(list(iterator), 0)


def _continued(items: list[Any], index: int) -> Iterator[Any]:
    return _ListIterator(items, index)


class _ListIterator:
    """Goes on through a list as Python does.

    Dynamo's own would miss what the loop adds to the list. It would also advance before a graph's
    assignments are made, so that those would reach the wrong items.
    """

    def __init__(self, items: list[Any], index: int) -> None:
        self.items, self.index = items, index

    def __iter__(self) -> "_ListIterator":
        return self

    def __next__(self) -> Any:
        if self.index >= len(self.items):
            raise StopIteration
        self.index += 1
        return self.items[self.index - 1]


def _report(frame: Any, cause: Any, *, is_resumed: bool) -> None:
    """`cause` is Dynamo's exception or reason."""
    stack = getattr(cause, "real_stack", None) or getattr(cause, "user_stack", None) or []
    name, source = findings.users_place([*frames.stack_of(frame), *stack])
    why = str(getattr(cause, "reason", None) or cause or _BRANCH).strip().splitlines()[0]
    why = _BRANCH if why.startswith("generic_jump") else why.rstrip(".")
    lost = "Nothing fuses across it"
    if not is_resumed:
        lost = "The loop around it runs as Python, so nothing fuses between the calls in that loop"
    text = f"`{source}`: {why}. {lost}. Move it out of forward, or write it with tensors"
    if findings.note(findings.Finding("break", name, False, text)):
        _log.info("Graph break at %s, %s", name, text)
