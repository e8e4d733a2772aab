"""Keeps torch.compile away from the code that stands between a model and torch."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

_F = TypeVar("_F", bound=Callable[..., Any])


def never_compiled(function: _F) -> _F:
    """After a graph break, torch.compile would compile it as a function of the model's, and could
    then run the graph of one intercepted call for another. It may still be inlined into a graph.
    Unlike torch.compiler.disable, this costs no time."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
