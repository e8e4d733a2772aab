"""Lets Dynamo read a global that the traced code has just created, as snnTorch's `reset` does."""

from collections.abc import Callable
from typing import Any

from snncore.compiler.idioms import wrapping


def install() -> None:
    wrapping.around_method("symbolic_convert:InliningInstructionTranslator", "load_builtin", _load)


def _load(dynamos: Callable[..., None], frame: Any, instruction: Any) -> None:
    """Dynamo puts off each assignment, and takes a name that its module lacks for a builtin."""
    name, changes = instruction.argval, frame.output.side_effects
    if name not in frame.f_builtins:
        _, module, _ = frame.get_globals_source_and_value(name)
        if changes.has_pending_mutation_of_attr(module, name):
            frame.push(changes.load_attr(module, name))
            return
    dynamos(frame, instruction)
