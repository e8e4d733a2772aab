"""Finds what the user calls a layer, for an error that comes long after its call."""

import gc

from torch import nn

from snncore import _torch


def describe(layer: nn.Module) -> str:
    """Names a layer by its path and class. No module knows its parent, so this looks at all."""
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    parents = {
        id(child): (name, module)
        for module in modules
        if vars(module).keys() >= {*_torch.MODULE_STORES}
        for name, child in _torch.own_children(module).items()
    }
    names, module = [], layer
    while id(module) in parents:
        name, module = parents.pop(id(module))
        names.append(name)
    path, kind = ".".join(reversed(names)), type(layer).__name__
    return f"{path!r} ({kind})" if path else f"a {kind}"
