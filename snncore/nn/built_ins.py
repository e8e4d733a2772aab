"""The built-in neurons: their arguments, defaults and limits. `snncore.steps` has the equations.

Unless its docstring says otherwise, a neuron charges to `h`, fires `s = surrogate(h - v_threshold)`
and resets `v` to `v_reset`, or to `h - v_threshold` if `v_reset` is None. `r` is `v_reset`, or 0.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypedDict, Unpack

import torch
from torch import Tensor, nn

from snncore import steps
from snncore.errors import check_flag
from snncore.frontend import binding
from snncore.frontend.precision import Precision
from snncore.frontend.signature import as_mapping
from snncore.nn.neuron import Neuron
from snncore.program.trace import Step
from snncore.runtime.spike import Surrogate
from snncore.runtime.values import ABOVE_ONE, ANY, AT_LEAST_ONE, POSITIVE, Limit, Value, check_value
from snncore.surrogate import Sigmoid

_Firing = Surrogate | Callable[..., Any]  # The second is the `apply` of an autograd.Function.

LIMITS = {
    "tau": AT_LEAST_ONE,
    "tau_w": POSITIVE,
    "delta_T": POSITIVE,
    "levels": Limit("a whole number, at least 1", lambda n: (n >= 1) & (n % 1 == 0), False),
}
_STARTS = {"v": "v_reset", "w": "w_rest"}


class _Options(TypedDict, total=False):
    initial: Mapping[str, Value | str] | None
    stateful: bool
    batch_first: bool
    backend: str | None
    precision: Precision | None


class _BuiltIn(Neuron):
    _own_step: ClassVar[Step]

    def __init__(self, arguments: Mapping[str, Any], options: _Options) -> None:
        """`arguments` holds a value for each of the step's parameters, among others."""
        names = binding.param_names(type(self)._own_step)
        for option in options.keys() - _Options.__optional_keys__:
            own = [name for name in arguments if name not in ("self", "options", "__class__")]
            raise TypeError(
                f"{type(self).__name__} has no argument {option!r}. It takes "
                f"{', '.join(own + list(_Options.__annotations__))}."
            )
        params = {name: arguments[name] for name in names}
        if "surrogate" in params and params["surrogate"] is None:
            params["surrogate"] = Sigmoid()
        initial = {state: start for state, start in _STARTS.items() if start in names}
        options["initial"] = {**initial, **as_mapping("initial", options.get("initial"))}
        super().__init__(type(self)._own_step, params, **options)

    def _check_param(self, name: str, value: Any) -> None:
        if name == "surrogate":
            if not isinstance(value, Surrogate):
                raise TypeError(
                    f"surrogate must be a Surrogate instance, such as surrogate.ATan(), or the "
                    "`apply` of an autograd.Function, but got "
                    f"{value!r:.80}"
                )
        elif name in ("decay_input", "detach_reset"):
            check_flag(name, value)
        elif name != "v_reset" or value is not None:
            check_value(name, value, LIMITS.get(name, ANY))


class IF(_BuiltIn):
    """Integrate and fire: `h = v + x`."""

    _own_step = staticmethod(steps.integrate_and_fire)

    def __init__(
        self,
        v_threshold: Value = 1.0,
        *,
        v_reset: Value | None = 0.0,
        surrogate: _Firing | None = None,
        detach_reset: bool = False,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(locals(), options)


class LIF(_BuiltIn):
    """Leaky integrate and fire: `h = v + (x - (v - r)) / tau`.

    Without `decay_input`, `h = v - (v - r) / tau + x`.
    """

    _own_step = staticmethod(steps.leaky)

    def __init__(
        self,
        tau: Value = 2.0,
        *,
        decay_input: bool = True,
        v_threshold: Value = 1.0,
        v_reset: Value | None = 0.0,
        surrogate: _Firing | None = None,
        detach_reset: bool = False,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(locals(), options)


def _leak_logit(init_tau: Value) -> nn.Parameter:
    check_value("init_tau", init_tau, ABOVE_ONE)
    is_float = isinstance(init_tau, Tensor) and init_tau.is_floating_point()
    tau = torch.as_tensor(init_tau, dtype=None if is_float else torch.float64).detach()
    # At least one dimension, since FSDP refuses a parameter with none.
    w = torch.atleast_1d(-torch.log(tau - 1))
    return nn.Parameter(w if is_float else w.to(torch.get_default_dtype()))


class PLIF(_BuiltIn):
    """LIF that learns its time constant: `1 / tau = sigmoid(w)`.

    The parameter `w` has the shape of `init_tau`, or `[1]` for a number.
    """

    _own_step = staticmethod(steps.parametric_leaky)

    def __init__(
        self,
        init_tau: Value = 2.0,
        *,
        decay_input: bool = True,
        v_threshold: Value = 1.0,
        v_reset: Value | None = 0.0,
        surrogate: _Firing | None = None,
        detach_reset: bool = False,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__({**locals(), "w": _leak_logit(init_tau)}, options)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        saved = state_dict.get(prefix + "w")
        if isinstance(saved, Tensor) and saved.dim() == 0:  # As other libraries store it.
            state_dict[prefix + "w"] = saved.reshape(1)
        super()._load_from_state_dict(state_dict, prefix, *args)


class QIF(_BuiltIn):
    """Quadratic integrate and fire: `h = v + (x + a0 * (v - v_rest) * (v - v_c)) / tau`."""

    _own_step = staticmethod(steps.quadratic)

    def __init__(
        self,
        tau: Value = 2.0,
        *,
        v_c: Value = 0.8,
        a0: Value = 1.0,
        v_rest: Value = 0.0,
        v_threshold: Value = 1.0,
        v_reset: Value | None = -0.1,
        surrogate: _Firing | None = None,
        detach_reset: bool = False,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(locals(), options)


class EIF(_BuiltIn):
    """Exponential integrate and fire.

    `h = v + (x + v_rest - v + delta_T * exp((v - theta_rh) / delta_T)) / tau`
    """

    _own_step = staticmethod(steps.exponential)

    def __init__(
        self,
        tau: Value = 2.0,
        *,
        delta_T: Value = 1.0,
        theta_rh: Value = 0.8,
        v_rest: Value = 0.0,
        v_threshold: Value = 1.0,
        v_reset: Value | None = -0.1,
        surrogate: _Firing | None = None,
        detach_reset: bool = False,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(locals(), options)


class Izhikevich(_BuiltIn):
    """QIF with an adaptation current `w`, which starts at `w_rest`.

    `h = v + (x + a0 * (v - v_rest) * (v - v_c) - w) / tau`
    `w = w + (a * (h - v_rest) - w) / tau_w + b * s`
    """

    _own_step = staticmethod(steps.izhikevich)

    def __init__(
        self,
        tau: Value = 2.0,
        *,
        v_c: Value = 0.8,
        a0: Value = 1.0,
        v_rest: Value = -0.1,
        w_rest: Value = 0.0,
        tau_w: Value = 2.0,
        a: Value = 0.0,
        b: Value = 0.0,
        v_threshold: Value = 1.0,
        v_reset: Value | None = 0.0,
        surrogate: _Firing | None = None,
        detach_reset: bool = False,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(locals(), options)


class SynapticLIF(_BuiltIn):
    """LIF behind a decaying synaptic current: `i = alpha * i + x`, then `h = beta * v + i`."""

    _own_step = staticmethod(steps.synaptic)

    def __init__(
        self,
        alpha: Value = 0.8,
        *,
        beta: Value = 0.9,
        v_threshold: Value = 1.0,
        v_reset: Value | None = 0.0,
        surrogate: _Firing | None = None,
        detach_reset: bool = False,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(locals(), options)


class AdaptiveLIF(_BuiltIn):
    """LIF with adaptation. It fires on `v`, and the last spike `s` resets it one step later.

    `w = beta * w + a * v + b * s`
    `v = alpha * (v - s * v_threshold) + (1 - alpha) * (x - w)`
    """

    _own_step = staticmethod(steps.adaptive)

    def __init__(
        self,
        alpha: Value = 0.9,
        *,
        beta: Value = 0.98,
        a: Value = 0.5,
        b: Value = 1.0,
        v_threshold: Value = 1.0,
        surrogate: _Firing | None = None,
        detach_reset: bool = False,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(locals(), options)


class IntegerLIF(_BuiltIn):
    """Emits a count from 0 to `levels`, not a binary spike.

    `h = decay * v + x`, `s = round(clamp(h, 0, levels))` with slope 1 inside, `v = h - s`
    """

    _own_step = staticmethod(steps.integer)

    def __init__(
        self,
        decay: Value = 0.25,
        *,
        levels: Value = 4,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(locals(), options)


class LeakyIntegrator(_BuiltIn):
    """A read-out that never fires. Its output is `v = v + (x - v) / tau`."""

    _own_step = staticmethod(steps.integrator)

    def __init__(
        self,
        tau: Value = 2.0,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(locals(), options)
