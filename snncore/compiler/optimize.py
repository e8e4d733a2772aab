"""`optimize`: makes a model's own `forward` run under a `FusionMode`."""

import functools
import logging
from collections.abc import Container
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from snncore import _torch
from snncore.compiler.analysis import FusionAnalysis
from snncore.compiler.planned import PLAN_VERSION, PlannedMode
from snncore.compiler.stateless import StatelessForward
from snncore.nn.example_run import leaving_no_trace
from snncore.nn.subclassing import asks_for_its_own_class, class_of, set_class, subclass, unwrapped
from snncore.ops.conditions import WRAPPERS, must_run_plain
from snncore.runtime.checks import check_module

_M = TypeVar("_M", bound=nn.Module)
_log = logging.getLogger("snncore")
# The model's attribute for what the example run found. It is pickled, so it is plain data.
_PLAN = "_snncore_plan"


def optimize(model: _M, *example_inputs: Any, channels_last: bool | None = None) -> _M:
    """Make the model's training step faster and smaller, in place, with the same mathematics.

    It fuses each BatchNorm with its neuron, keeps spikes as bits, max-pools without indices, and
    runs convolutions channels-last where that pays. It runs `model(*example_inputs)`, perhaps
    several times, to see what can fuse, and logs that to the logger "snncore" at level INFO.

    `channels_last` overrules its judgement of whether the model can take that layout.
    """
    model = unwrapped(model)
    check_module("model", model)
    if vars(model):  # An empty model is being unpickled, and gets its state later.
        _check(model, example_inputs, channels_last)
        if _torch.FUSION.is_off():
            return model
        vars(model)[_PLAN] = _make_plan(model, example_inputs, channels_last)
    plain = _plain_class(model)
    set_class(model, _optimized(plain, asks_for_its_own_class(plain)))
    return model


def undo_optimize(model: nn.Module) -> bool:
    """Whether it was optimized."""
    plain = _plain_class(model)
    if is_optimized := plain is not class_of(model):
        set_class(model, plain)
        vars(model).pop(_PLAN, None)
    return is_optimized


def _check(model: nn.Module, example_inputs: tuple[Any, ...], channels_last: object) -> None:
    if not isinstance(channels_last, bool | None):
        raise TypeError(f"channels_last must be True, False or None, but got {channels_last!r:.80}")
    if isinstance(model, torch.fx.GraphModule):
        raise TypeError("a GraphModule rewrites its own class. Pass nn.Sequential(model) instead.")
    if not example_inputs:
        raise TypeError("optimize needs the inputs of one call, as in optimize(model, images)")
    forward = vars(model).get("forward")
    forward = forward.replaced if isinstance(forward, StatelessForward) else forward
    if forward is not None or isinstance(model, WRAPPERS):
        raise TypeError(
            f"this {type(model).__name__} is wrapped, compiled, or has had its forward replaced. "
            "Call optimize on the model first."
        )
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("the model has lazy layers with no parameters yet. Call it once first.")


def _make_plan(
    model: nn.Module, example_inputs: tuple[Any, ...], channels_last: bool | None
) -> dict[str, Any]:
    def analyse(channels_last: bool, fused: Container[str] | None) -> FusionAnalysis:
        inputs = _torch.tree_map_only(Tensor, Tensor.clone, example_inputs)
        with leaving_no_trace(model):
            analysis = FusionAnalysis(model, channels_last=channels_last, fused=fused)
            analysis.watch(lambda: _plain_class(model).forward(model, *inputs))
        return analysis

    # Try the most optimized settings first. If the plainest fails too, the error is the model's.
    layouts = (True, False) if channels_last is None else (channels_last,)
    *attempts, last = ((converts, fused) for fused in (None, ()) for converts in layouts)
    for attempt in attempts:
        try:
            analysis = analyse(*attempt)
            break
        except RuntimeError as error:
            settings = (attempt[0], attempt[1] is None)
            _log.info(
                "The model fails with channels-last=%s and fusion=%s: %s", *settings, str(error)
            )
    else:
        analysis = analyse(*(attempt := last))
    findings = analysis.findings()
    for name, finding in findings.items():
        _log.info("BatchNorm %r %s", name, finding.verdict)
    converts, layout = attempt[0], "on for 16-bit convolutions on a GPU" if attempt[0] else "off"
    norms = {name: finding.chain for name, finding in findings.items() if finding.chain}
    if converts and channels_last is None:
        if not analysis.layout_objection and analysis.deferred_norms() != norms.keys():
            analysis = analyse(True, norms)  # A BatchNorm that is left alone passes the layout on.
        if analysis.layout_objection:
            converts, layout = False, f"off: {analysis.layout_objection}"
    _log.info("Spikes are kept as bits, and channels-last is %s", layout)
    insists = {"insists_on_layout": True} if channels_last else {}
    return {"version": PLAN_VERSION, "channels_last": converts, "norms": norms, **insists}


def _plain_class(model: nn.Module) -> Any:
    return vars(class_of(model)).get("_plain_class", class_of(model))


@functools.cache
def _optimized(cls: type[nn.Module], key: object) -> Any:
    """A subclass that runs under the mode. Hooks could not leave it after a KeyboardInterrupt."""

    @functools.wraps(cls.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A slice of an optimized nn.Sequential has this class, but no plan.
        if must_run_plain() or (plan := vars(self).get(_PLAN)) is None:
            return cls.forward(self, *args, **kwargs)
        return PlannedMode(self, plan).run(cls.forward, self, *args, **kwargs)

    return subclass(cls, (cls,), optimize, forward=forward, _plain_class=cls)
