"""The built-in neurons: their arguments, defaults and limits. `snncore.steps` has the equations."""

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
    """Integrate and fire: `h = v + x`.

    Each built-in neuron takes a current `x` of `[T, batch, ...]`, and returns spikes of that shape.
    In a step it charges the voltage `v` to `h`, fires `s = surrogate(h - v_threshold)`, and resets.
    A numeric argument may be a number, a tensor that broadcasts against one step, or an
    `nn.Parameter`, which is learned.

    Args:
        v_threshold: The neuron fires where `h >= v_threshold`, or `>` with a strict surrogate.
        v_reset: The voltage at the start and after a spike. With None, the voltage starts at 0,
            and a spike subtracts `v_threshold`.
        surrogate: A `Surrogate`, or the `apply` of an autograd.Function. None means `Sigmoid(4.0)`.
        detach_reset: Let no gradient pass through the spike in the reset.
        **options: `initial`, `stateful`, `batch_first`, `backend` and `precision`, as for `Neuron`.

    Example:
        >>> snncore.IF()(torch.full((6, 1), 0.5)).flatten()
        tensor([0., 1., 0., 1., 0., 1.])
    """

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
    """Leaky integrate and fire: `h = v + (x - (v - r)) / tau`, where `r` is `v_reset` or 0.

    `v_threshold`, `v_reset`, `surrogate`, `detach_reset` and `options` are those of `IF`.

    Args:
        tau: The time constant, in steps. It must be at least 1.
        decay_input: If false, the input is not divided: `h = v - (v - r) / tau + x`.

    Example:
        >>> snncore.LIF(tau=2.0)(torch.full((6, 1), 1.5)).flatten()
        tensor([0., 1., 0., 1., 0., 1.])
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
    """LIF that learns its time constant, through the parameter `w`: `1 / tau = sigmoid(w)`.

    `v_threshold`, `v_reset`, `surrogate`, `detach_reset` and `options` are those of `IF`.

    Args:
        init_tau: The first time constant, above 1. `w` has its shape, or `[1]` for a number.
        decay_input: As for `LIF`.

    Example:
        >>> snncore.PLIF(torch.full((16,), 2.0)).w.shape
        torch.Size([16])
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
    """Quadratic integrate and fire: `h = v + (x + a0 * (v - v_rest) * (v - v_c)) / tau`.

    `v_threshold`, `v_reset`, `surrogate`, `detach_reset` and `options` are those of `IF`.

    Args:
        tau: The time constant, in steps. It must be at least 1.
        v_c: The critical voltage, above which the voltage rises with no input.
        a0: The strength of the quadratic term.
        v_rest: The resting voltage.

    Example:
        >>> snncore.QIF()(torch.full((6, 1), 1.0)).flatten()
        tensor([0., 0., 1., 0., 0., 1.])
    """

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

    `v_threshold`, `v_reset`, `surrogate`, `detach_reset` and `options` are those of `IF`.

    Args:
        tau: The time constant, in steps. It must be at least 1.
        delta_T: The width of the exponential rise, above 0.
        theta_rh: The rheobase threshold, where the rise takes over.
        v_rest: The resting voltage.

    Example:
        >>> snncore.EIF()(torch.full((6, 1), 1.0)).flatten()
        tensor([0., 1., 0., 1., 0., 1.])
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
    """QIF with an adaptation current `w`.

    `h = v + (x + a0 * (v - v_rest) * (v - v_c) - w) / tau`, and then
    `w = w + (a * (h - v_rest) - w) / tau_w + b * s`.

    `tau`, `v_c`, `a0` and `v_rest` are those of `QIF`.
    `v_threshold`, `v_reset`, `surrogate`, `detach_reset` and `options` are those of `IF`.

    Args:
        w_rest: The value of `w` at the start.
        tau_w: The time constant of `w`, above 0.
        a: How strongly the voltage drives `w`.
        b: What each spike adds to `w`.

    Example:
        >>> snncore.Izhikevich(b=1.0)(torch.full((6, 1), 2.0)).flatten()
        tensor([0., 1., 0., 1., 0., 0.])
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
    """LIF behind a decaying synaptic current: `i = alpha * i + x`, then `h = beta * v + i`.

    `v_threshold`, `v_reset`, `surrogate`, `detach_reset` and `options` are those of `IF`.

    Args:
        alpha: The share of the current that a step keeps.
        beta: The share of the voltage that a step keeps.

    Example:
        >>> snncore.SynapticLIF()(torch.full((6, 1), 0.3)).flatten()
        tensor([0., 0., 1., 0., 1., 1.])
    """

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
    """LIF with an adaptation current `w`. It fires on `v`, and a spike `s` resets it a step later.

    `w = beta * w + a * v + b * s`, and then
    `v = alpha * (v - s * v_threshold) + (1 - alpha) * (x - w)`.

    `v_threshold`, `surrogate`, `detach_reset` and `options` are those of `IF`.

    Args:
        alpha: The share of the voltage that a step keeps.
        beta: The share of `w` that a step keeps.
        a: How strongly the voltage drives `w`.
        b: What each spike adds to `w`.

    Example:
        >>> snncore.AdaptiveLIF()(torch.full((6, 1), 6.0)).flatten()
        tensor([0., 1., 0., 0., 1., 0.])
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
    """LIF that emits a count of spikes: `h = decay * v + x`, `s = round(clamp(h, 0, levels))`.

    The reset is `v = h - s`. The count's slope is 1 between 0 and `levels`, and 0 outside.

    Args:
        decay: The share of the voltage that a step keeps.
        levels: The largest count, a whole number. It cannot be learned.
        **options: As for `IF`.

    Example:
        >>> snncore.IntegerLIF()(torch.full((6, 1), 2.45)).flatten()
        tensor([2., 3., 2., 3., 2., 3.])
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
    """A read-out that never fires. It returns the voltage, `v = v + (x - v) / tau`.

    Args:
        tau: The time constant, in steps. It must be at least 1.
        **options: As for `IF`.

    Example:
        >>> snncore.LeakyIntegrator(tau=2.0)(torch.ones(3, 1)).flatten()
        tensor([0.5000, 0.7500, 0.8750])
    """

    _own_step = staticmethod(steps.integrator)

    def __init__(
        self,
        tau: Value = 2.0,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(locals(), options)
