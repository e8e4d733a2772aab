"""Finds patches to a library's class of neuron, which our kernels would ignore."""

import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from snncore.compat.libraries import package_of
from snncore.frontend.guards.libraries import Kind, kind_of

_OF_ANY_MODULE = {*dir(nn.Module)} - {"forward"}


def _methods(theirs: type) -> Iterator[tuple[str, Any]]:
    for name in dir(theirs):
        member = inspect.getattr_static(theirs, name)
        member = getattr(member, "__func__", member)
        if name not in _OF_ANY_MODULE and (callable(member) or isinstance(member, property)):
            yield name, member


def patched_method(theirs: type) -> str | None:
    """The name of a method of the library's class that has been replaced with the user's code."""
    package = package_of(theirs.__module__)

    def is_patch(member: Any) -> bool:
        if not inspect.isfunction(member) or kind_of(member) is not Kind.USER:
            return False
        return package is None or package_of(member.__globals__["__name__"]) != package

    return next((name for name, member in _methods(theirs) if is_patch(member)), None)


def method_reader(theirs: type) -> Callable[[type], tuple[Any, ...]]:
    """Makes a function that reads the library's instance methods from a class."""
    names = [name for name, _ in _methods(theirs) if not inspect.ismethod(getattr(theirs, name))]
    return operator.attrgetter(*names)
