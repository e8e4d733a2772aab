"""The functions in whose middle no graph may end. A break in one ends the graph at its call."""

import dis
import functools
import os
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from snncore import _torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = os.path.join(_TORCH, "nn", "modules")
_ASKING = "should_allow_nested_graph_breaks"
_found = weakref.WeakSet[CodeType]()  # By `_avoid_skipping_the_rest`.


@functools.lru_cache(maxsize=4096)
def _stays_whole(code: CodeType) -> bool:
    if code.co_filename.startswith(_TORCH) and not code.co_filename.startswith(_LAYERS):
        return True  # Such as FSDP's code, which Dynamo would otherwise never compile alone.
    if _torch.is_at_least("2.13") or code.co_qualname == "Module._call_impl":
        return False
    # Before 2.13, a closure or a comprehension would resume with another module's globals.
    has_comprehension = dis.opmap.get("LOAD_FAST_AND_CLEAR") in {*code.co_code[::2]}
    return bool(code.co_freevars or code.co_cellvars or has_comprehension)


def install() -> None:
    """Makes Dynamo ask `_stays_whole`. For any other backend it does what it did."""
    for kind in [*vars(_torch.dynamo("variables.functions")).values()]:
        if isinstance(kind, type) and _ASKING in vars(kind):
            setattr(kind, _ASKING, _also_asking_us(vars(kind)[_ASKING]))
    if not _torch.is_at_least("2.13"):
        _avoid_skipping_the_rest()


def _also_asking_us(allows: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def allows_for_us(function: Any) -> bool:
        code = function.get_code()  # Dynamo asks very often, so the cheap tests come first.
        is_whole = (code in _found or _stays_whole(code)) and _torch.compiles_for_us()
        return not is_whole and allows(function)

    return allows_for_us


def _avoid_skipping_the_rest() -> None:
    """Running the rest of a callee as Python would mix up its caller's variables."""
    frames = _torch.dynamo("symbolic_convert:InliningInstructionTranslator")
    skip_rest = frames.step_graph_break

    def skip_rest_or_restart(frame: Any, *args: Any) -> Any:
        if _torch.compiles_for_us():
            _found.add(frame.f_code)
            _torch.restart_capture()
        return skip_rest(frame, *args)

    frames.step_graph_break = skip_rest_or_restart
