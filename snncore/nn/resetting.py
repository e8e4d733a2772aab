"""Returns a model to rest: our layers, and those of SpikingJelly and snnTorch."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from snncore.nn.layer import Resettable, cannot_mask, check_mask, companion_of
from snncore.runtime.checks import check_module
from snncore.runtime.onnx import note_reset


def reset(model: nn.Module, mask: Tensor | None = None) -> None:
    """Return every layer in `model` that carries a state to rest.

    That includes the layers of SpikingJelly and snnTorch, converted or not.

    Args:
        model: Any module.
        mask: A bool tensor `[batch]`. Only the samples where it is true return to rest. If a layer
            cannot do that, as an unconverted one cannot, the call raises and resets nothing.

    Example:
        >>> lif = snncore.LIF(stateful=True)
        >>> spikes = lif(torch.ones(1, 2, 1))  # [T, batch, features]
        >>> snncore.reset(lif, torch.tensor([True, False]))
        >>> lif.carried_state["v"].flatten().tolist()
        [0.0, 0.5]
    """
    check_module("model", model)
    if mask is None:
        return reset_all(model.modules())
    check_mask(mask)
    layers = [companion_of(module) for module in model.modules() if reset_of(module)]
    # Every layer checks the mask first, so that a refusal changes nothing.
    for layer in layers:
        if not isinstance(layer, Resettable) and _has_run(layer):
            raise cannot_mask(layer, "it is neither a converted neuron nor a compatible layer")
    for apply in [m._prepare_masked_reset(mask) for m in layers if isinstance(m, Resettable)]:
        apply()


def reset_all(modules: Iterable[nn.Module]) -> None:
    note_reset(modules := list(modules))
    for module in modules:
        if (forget := reset_of(module)) is not None:  # torch 2.11 cannot trace a method's truth.
            forget()


def reset_of(module: Any) -> Callable[[], object] | None:
    """The method that returns it to rest, if it is a layer that we know."""
    if isinstance(layer := companion_of(module), Resettable):
        return layer._forget
    if hasattr(type(module), "register_memory"):  # SpikingJelly's, such as its Dropout.
        return module.reset  # type: ignore[no-any-return]
    return module.reset_mem if hasattr(type(module), "reset_mem") else None


def with_state(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules for which `reset_of` may find a method. It is quick, since it asks classes."""
    classes: Any = tuple(map(type, modules))
    return [modules[place] for place in _places_with_state(classes)]


@functools.lru_cache(maxsize=16)
def _places_with_state(classes: Sequence[type]) -> list[int]:
    marks = ("_forget", "register_memory", "reset_mem")
    return [at for at, cls in enumerate(classes) if any(hasattr(cls, mark) for mark in marks)]


def _has_run(layer: Any) -> bool:
    """Whether another library's layer may be away from rest."""
    if hasattr(type(layer), "reset_mem"):
        return any(state.numel() for name, state in layer.named_buffers() if name == "mem")
    return any(
        each.numel() if isinstance(each, Tensor) else isinstance(each, list) and each
        for each in layer.memories()
    )
