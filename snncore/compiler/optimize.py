"""`optimize`: `compile` ahead of time, in a form that copies and pickles keep."""

import contextlib
import functools
import weakref
from typing import Any, TypeVar

import torch
from torch import nn

from snncore import _torch
from snncore.compiler.backend import Backend
from snncore.compiler.capture import Capture, check_unwrapped, is_capture_off, set_copying
from snncore.compiler.stateless import StatelessForward
from snncore.errors import check_format
from snncore.nn.example_run import copied, leaving_no_trace
from snncore.nn.layer import companion_of
from snncore.nn.subclassing import asks_for_its_own_class, class_of, set_class, subclass, unwrapped
from snncore.runtime.checks import check_module

_M = TypeVar("_M", bound=nn.Module)
_PLAN = "_snncore_plan"  # The model's attribute for its settings. Pickles hold it.
_PLAN_VERSION = 2  # Version 1 also lists the norms to fuse, which a capture finds by itself.
_captures = weakref.WeakKeyDictionary[nn.Module, Capture]()


def optimize(model: _M, *example_inputs: Any, channels_last: bool | None = None) -> _M:
    """Compile the model now, on an example, so that its copies and pickles are compiled too.

    It does what `compile` does, and also for `model.forward(x)`. The example's run leaves the
    parameters, buffers, attributes and random generators as they were.

    Args:
        model: Any module. It changes in place, and becomes an instance of a subclass of its class.
        example_inputs: The arguments of one call. Later calls may have other shapes and branches.
        channels_last: `False` keeps every convolution in the model's own layout. Otherwise 16-bit
            convolutions on a GPU run channels-last.

    Returns:
        The same model.

    Example:
        >>> x = torch.randn(4, 2, 8)  # [T, batch, features]
        >>> model = snncore.optimize(nn.Sequential(nn.Linear(8, 3), snncore.LIF()), x)
        >>> model(x).shape
        torch.Size([4, 2, 3])
    """
    model = unwrapped(model)
    check_module("model", model)
    if companion_of(model) is not model:  # A converted layer alone already runs on its kernel.
        return model
    plain = _plain_class(model)
    optimized = _optimized(plain, asks_for_its_own_class(plain))
    if vars(model):  # An empty model is being unpickled, and gets its plan later.
        _check(model, example_inputs, channels_last)
        capture = Capture(Backend(channels_last=channels_last is not False))
        # The run sees the model as it will be, since Dynamo guards on that. An error undoes it.
        with leaving_no_trace(model), contextlib.ExitStack() as undo:
            undo.callback(set_class, model, class_of(model))
            set_class(model, optimized)
            set_copying(model, is_on=True)
            capture.run(plain.forward, model, copied(example_inputs), {})
        set_copying(model, is_on=True)
        _captures[model] = capture
        vars(model)[_PLAN] = {"version": _PLAN_VERSION, "channels_last": channels_last is not False}
    set_class(model, optimized)
    return model


def undo_optimize(model: nn.Module) -> bool:
    """Gives the model its own class back. Returns whether it was optimized."""
    plain = _plain_class(model)
    if is_optimized := plain is not class_of(model):
        set_class(model, plain)
        vars(model).pop(_PLAN, None)
        _captures.pop(model, None)
        set_copying(model, is_on=False)
    return is_optimized


def allows_channels_last(model: nn.Module) -> bool:
    """False if `optimize` was told to keep the layout of the model, or of a part of it."""
    plans = [vars(module)[_PLAN] for module in model.modules() if _PLAN in vars(module)]
    return all(plan["channels_last"] for plan in plans)


def _check(model: nn.Module, example_inputs: tuple[Any, ...], channels_last: object) -> None:
    if not isinstance(channels_last, bool | None):
        raise TypeError(f"channels_last must be True, False or None, but got {channels_last!r:.80}")
    if isinstance(model, torch.fx.GraphModule):
        raise TypeError("a GraphModule rewrites its own class. Pass nn.Sequential(model) instead.")
    if not example_inputs:
        raise TypeError("optimize needs the inputs of one call, as in optimize(model, images)")
    check_unwrapped(model, "optimize")
    forward = vars(model).get("forward")
    if (forward.replaced if isinstance(forward, StatelessForward) else forward) is not None:
        raise TypeError(
            f"this {type(model).__name__} has had its forward replaced. Call optimize on the "
            "model first, or pass nn.Sequential(model)."
        )


def _plain_class(model: nn.Module) -> Any:
    return vars(class_of(model)).get("_plain_class", class_of(model))


@functools.cache
def _optimized(cls: type[nn.Module], key: object) -> Any:
    """Makes a subclass whose `forward` is compiled."""

    @functools.wraps(cls.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A slice of an optimized nn.Sequential has this class, but no plan.
        if is_capture_off() or _PLAN not in vars(self) or _torch.is_replica(self):
            return cls.forward(self, *args, **kwargs)
        return _capture_of(self).run(cls.forward, self, args, kwargs)

    return subclass(cls, (cls,), optimize, forward=forward, _plain_class=cls)


def _capture_of(model: nn.Module) -> Capture:
    """A copy or an unpickled model gets its own at its first call."""
    if model not in _captures:
        version, cure = vars(model)[_PLAN]["version"], ", or call optimize on it again"
        check_format("this model was optimized", version, _PLAN_VERSION, cure)
        _captures[model] = Capture(Backend(channels_last=allows_channels_last(model)))
        set_copying(model, is_on=True)
    return _captures[model]
