"""SpikingJelly's neurons. Each takes `BaseNode`'s arguments after its own.

Their methods are plain Python that a subclass may override. A call traces them into a kernel.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from snncore import steps
from snncore.compat.spikingjelly import surrogate
from snncore.compat.spikingjelly._base_node import (
    BaseNode,
    SurrogateFunction,
    as_rest,
    one_of,
    per_neuron,
)
from snncore.compat.spikingjelly._memory import SETTINGS
from snncore.compat.spikingjelly._missing import explaining_absence
from snncore.nn.built_ins import LIMITS
from snncore.runtime.fx import as_leaf
from snncore.runtime.values import ABOVE_ONE, ANY, check_value

__all__ = [
    "BaseNode",
    "EIFNode",
    "IFNode",
    "IzhikevichNode",
    "LIFNode",
    "MultiStepEIFNode",
    "MultiStepIFNode",
    "MultiStepLIFNode",
    "MultiStepParametricLIFNode",
    "ParametricLIFNode",
    "QIFNode",
    "surrogate",  # Code reaches it as `neuron.surrogate`.
]
__getattr__ = explaining_absence(__name__)
BaseNode.__module__ = __name__


def _assign(node: BaseNode, **constants: Any) -> None:
    for name, value in constants.items():
        check_value(name, value, LIMITS.get(name, ANY))
        setattr(node, name, value)


def _mode(step_mode: str | bool) -> str:
    """The step mode. A bool is 0.0.0.0.12's `cupy_fp32_inference`, which has the same position."""
    return "s" if isinstance(step_mode, bool) else step_mode


class IFNode(BaseNode):
    """Integrate and fire: `v = v + x`. `cupy_fp32_inference` changes nothing.

    Example:
        >>> snncore.compat.spikingjelly.neuron.IFNode()(torch.tensor([0.5, 3.0]))
        tensor([0., 1.])
    """

    def __init__(
        self,
        v_threshold: Any = 1.0,
        v_reset: Any = 0.0,
        surrogate_function: SurrogateFunction = surrogate.Sigmoid(),
        detach_reset: bool = False,
        step_mode: str = "s",
        backend: str = "torch",
        store_v_seq: bool = False,
        *,
        cupy_fp32_inference: bool = False,
    ) -> None:
        firing = (v_threshold, v_reset, surrogate_function, detach_reset)
        super().__init__(*firing, _mode(step_mode), backend, store_v_seq)

    def neuronal_charge(self, x: Tensor) -> None:
        self.v = self.v + x


class LIFNode(BaseNode):
    """Leaky integrate and fire, with `tau` and `decay_input` as in `snncore.LIF`.

    `cupy_fp32_inference` changes nothing.

    Example:
        >>> snncore.compat.spikingjelly.neuron.LIFNode()(torch.tensor([0.5, 3.0]))
        tensor([0., 1.])
    """

    tau: Any
    _shown = ("tau",)

    def __init__(
        self,
        tau: Any = 2.0,
        decay_input: bool = True,
        v_threshold: Any = 1.0,
        v_reset: Any = 0.0,
        surrogate_function: SurrogateFunction = surrogate.Sigmoid(),
        detach_reset: bool = False,
        step_mode: str = "s",
        backend: str = "torch",
        store_v_seq: bool = False,
        *,
        cupy_fp32_inference: bool = False,
    ) -> None:
        firing = (v_threshold, v_reset, surrogate_function, detach_reset)
        super().__init__(*firing, _mode(step_mode), backend, store_v_seq)
        _assign(self, tau=tau)
        self.decay_input = decay_input

    def neuronal_charge(self, x: Tensor) -> None:
        if (rest := _rest_unless_zero(self.v_reset)) is None:
            if self.decay_input:
                self.v = self.neuronal_charge_decay_input_reset0(x, self.v, self.tau)
            else:
                self.v = self.neuronal_charge_no_decay_input_reset0(x, self.v, self.tau)
        elif self.decay_input:
            self.v = self.neuronal_charge_decay_input(x, self.v, rest, self.tau)
        else:
            self.v = self.neuronal_charge_no_decay_input(x, self.v, rest, self.tau)

    # Subclasses written for 0.0.0.0.14 call and override these four.
    @staticmethod
    def neuronal_charge_decay_input(x: Tensor, v: Tensor, v_reset: Any, tau: Any) -> Any:
        """The charged membrane, with `decay_input`."""
        return steps.leak(x, v, lambda change: change / tau, v_reset, decay_input=True)

    @staticmethod
    def neuronal_charge_no_decay_input(x: Tensor, v: Tensor, v_reset: Any, tau: Any) -> Any:
        """The charged membrane, without `decay_input`."""
        return steps.leak(x, v, lambda change: change / tau, v_reset, decay_input=False)

    @staticmethod
    def neuronal_charge_decay_input_reset0(x: Tensor, v: Tensor, tau: Any) -> Any:
        """The charged membrane, with `decay_input` and a resting potential of 0."""
        return LIFNode.neuronal_charge_decay_input(x, v, None, tau)

    @staticmethod
    def neuronal_charge_no_decay_input_reset0(x: Tensor, v: Tensor, tau: Any) -> Any:
        """The charged membrane, without `decay_input` and with a resting potential of 0."""
        return LIFNode.neuronal_charge_no_decay_input(x, v, None, tau)


def _rest_unless_zero(v_reset: Any) -> Any:
    return None if isinstance(v_reset, (int, float)) and v_reset == 0 else v_reset


class ParametricLIFNode(BaseNode):
    """LIF that learns its time constant, `1 / tau = sigmoid(w)`. `w` has no dimensions.

    `tau` starts at `init_tau`, and `decay_input` is as in `snncore.LIF`.

    Example:
        >>> snncore.compat.spikingjelly.neuron.ParametricLIFNode().w.sigmoid().item()
        0.5
    """

    def __init__(
        self,
        init_tau: float = 2.0,
        decay_input: bool = True,
        v_threshold: Any = 1.0,
        v_reset: Any = 0.0,
        surrogate_function: SurrogateFunction = surrogate.Sigmoid(),
        detach_reset: bool = False,
        step_mode: str = "s",
        backend: str = "torch",
        store_v_seq: bool = False,
    ) -> None:
        check_value("init_tau", init_tau, ABOVE_ONE)
        firing = (v_threshold, v_reset, surrogate_function, detach_reset)
        super().__init__(*firing, step_mode, backend, store_v_seq)
        self.decay_input = decay_input
        self.w = nn.Parameter(torch.tensor(-math.log(init_tau - 1)))

    def neuronal_charge(self, x: Tensor) -> None:
        k, rest = self.w.sigmoid(), _rest_unless_zero(self.v_reset)
        self.v = steps.leak(x, self.v, lambda change: change * k, rest, self.decay_input)


class QIFNode(BaseNode):
    """Quadratic integrate and fire, with `tau`, `v_c`, `a0` and `v_rest` as in `snncore.QIF`.

    Example:
        >>> snncore.compat.spikingjelly.neuron.QIFNode()(torch.tensor([0.5, 3.0]))
        tensor([0., 1.])
    """

    _shown = ("tau", "v_c", "a0", "v_rest")

    def __init__(
        self,
        tau: Any = 2.0,
        v_c: Any = 0.8,
        a0: Any = 1.0,
        v_threshold: Any = 1.0,
        v_rest: Any = 0.0,
        v_reset: Any = -0.1,
        surrogate_function: SurrogateFunction = surrogate.Sigmoid(),
        detach_reset: bool = False,
        step_mode: str = "s",
        backend: str = "torch",
        store_v_seq: bool = False,
    ) -> None:
        firing = (v_threshold, v_reset, surrogate_function, detach_reset)
        super().__init__(*firing, step_mode, backend, store_v_seq)
        _assign(self, tau=tau, v_c=v_c, a0=a0, v_rest=v_rest)

    def neuronal_charge(self, x: Tensor) -> None:
        drive = steps.quadratic_drive(x, self.v, self.v_c, self.a0, self.v_rest)
        self.v = self.v + drive / self.tau


class EIFNode(BaseNode):
    """Exponential integrate and fire, as `snncore.EIF`.

    `tau`, `delta_T`, `theta_rh` and `v_rest` mean what they do there.

    Example:
        >>> snncore.compat.spikingjelly.neuron.EIFNode()(torch.tensor([0.5, 3.0]))
        tensor([0., 1.])
    """

    _shown = ("tau", "delta_T", "theta_rh", "v_rest")

    def __init__(
        self,
        tau: Any = 2.0,
        delta_T: Any = 1.0,
        theta_rh: Any = 0.8,
        v_threshold: Any = 1.0,
        v_rest: Any = 0.0,
        v_reset: Any = -0.1,
        surrogate_function: SurrogateFunction = surrogate.Sigmoid(),
        detach_reset: bool = False,
        step_mode: str = "s",
        backend: str = "torch",
        store_v_seq: bool = False,
    ) -> None:
        firing = (v_threshold, v_reset, surrogate_function, detach_reset)
        super().__init__(*firing, step_mode, backend, store_v_seq)
        _assign(self, tau=tau, delta_T=delta_T, theta_rh=theta_rh, v_rest=v_rest)

    def neuronal_charge(self, x: Tensor) -> None:
        self.v_float_to_tensor(x)
        drive = steps.exponential_drive(x, self.v, self.delta_T, self.theta_rh, self.v_rest)
        self.v = self.v + drive / self.tau


class IzhikevichNode(BaseNode):
    """QIF with the adaptation current `w`, as `snncore.Izhikevich`.

    `tau`, `v_c`, `a0`, `v_rest`, `w_rest`, `tau_w`, `a` and `b` mean what they do there.

    Example:
        >>> snncore.compat.spikingjelly.neuron.IzhikevichNode()(torch.tensor([0.5, 3.0]))
        tensor([0., 1.])
    """

    w: Any
    _usual_states = ("v", "w")
    _shown = ("tau", "v_c", "a0", "v_rest", "w_rest", "tau_w", "a", "b")

    def __init__(
        self,
        tau: Any = 2.0,
        v_c: Any = 0.8,
        a0: Any = 1.0,
        v_threshold: Any = 1.0,
        v_reset: Any = 0.0,
        v_rest: Any = -0.1,
        w_rest: Any = 0.0,
        tau_w: Any = 2.0,
        a: Any = 0.0,
        b: Any = 0.0,
        surrogate_function: SurrogateFunction = surrogate.Sigmoid(),
        detach_reset: bool = False,
        step_mode: str = "s",
        backend: str = "torch",
        store_v_seq: bool = False,
    ) -> None:
        firing = (v_threshold, v_reset, surrogate_function, detach_reset)
        super().__init__(*firing, step_mode, backend, store_v_seq)
        _assign(self, tau=tau, v_c=v_c, a0=a0, v_rest=v_rest, w_rest=w_rest, tau_w=tau_w, a=a, b=b)
        self.register_memory("w", as_rest(w_rest))

    def neuronal_charge(self, x: Tensor) -> None:
        drive = steps.quadratic_drive(x, self.v, self.v_c, self.a0, self.v_rest)
        self.v = self.v + (drive - self.w) / self.tau

    def neuronal_adaptation(self) -> None:
        """Assign `self.w` its value for the charged `self.v`."""
        self.w = steps.recovery(self.v, self.w, self.v_rest, self.tau_w, self.a)

    def neuronal_reset(self, spike: Tensor) -> None:
        super().neuronal_reset(spike)
        if self.detach_reset and self.v_reset is not None and self._detaches_only_the_charge:
            self.v = self.v + (spike - spike.detach()) * self.v_reset
        self.w = self.w + self.b * spike

    # In 0.0.0.0.14, a detached reset still passes a gradient through `spike * v_reset`.
    _detaches_only_the_charge = True

    def w_float_to_tensor(self, x: Tensor) -> None:
        """Give `w` the shape of `x`, if it is still a number."""
        self.w = per_neuron(self.w, x)

    def single_step_forward(self, x: Tensor) -> Tensor:
        self.v_float_to_tensor(x)
        self.w_float_to_tensor(x)
        self.neuronal_charge(x)
        self.neuronal_adaptation()
        spike = self.neuronal_fire()
        self.neuronal_reset(spike)
        return spike


class _MultiStep(BaseNode):
    """A node of 0.0.0.0.12 that takes `[T, ...]`. To its base class it is still in the mode "s"."""

    _always_has_v_seq = _starts_as_a_number = True

    def _add_memories(self) -> None:
        for name in SETTINGS:
            if not isinstance(value := getattr(self, name), nn.Parameter):
                delattr(self, name)
                self.register_memory(name, value)
        self.register_memory("v_seq", None)

    def forward(self, x_seq: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Return the spikes for `[T, ...]`. `v_seq` is computed if it is read."""
        if isinstance(x_seq, Proxy):
            return as_leaf(_MultiStep.forward, self, x_seq)(lengths=lengths)
        if lengths is None:  # A subclass's own may take no more.
            return self.multi_step_forward(x_seq)
        return self.multi_step_forward(x_seq, lengths=lengths)

    def _step(self, x: Any) -> Any:
        """One time step, through the `forward` of a later base class if that has its own."""
        step = super().forward
        return self.single_step_forward(x) if step.__func__ is BaseNode.forward else step(x)  # type: ignore[attr-defined]

    @property
    def step_mode(self) -> str:
        """Always "m": `set_step_mode` does not change it."""
        return "m"

    @step_mode.setter
    def step_mode(self, step_mode: str) -> None:
        one_of("step_mode", step_mode, self.supported_step_mode())


class MultiStepIFNode(_MultiStep, IFNode):
    """`IFNode` on `[T, ...]`. `lava_s_cale` changes nothing.

    Example:
        >>> node = snncore.compat.spikingjelly.neuron.MultiStepIFNode()
        >>> node(torch.rand(4, 2, 8)).shape
        torch.Size([4, 2, 8])
    """

    def __init__(
        self,
        v_threshold: Any = 1.0,
        v_reset: Any = 0.0,
        surrogate_function: SurrogateFunction = surrogate.Sigmoid(),
        detach_reset: bool = False,
        backend: str = "torch",
        lava_s_cale: int = 64,
    ) -> None:
        super().__init__(v_threshold, v_reset, surrogate_function, detach_reset, backend=backend)
        self._add_memories()


class MultiStepLIFNode(_MultiStep, LIFNode):
    """`LIFNode` on `[T, ...]`. `lava_s_cale` changes nothing.

    Example:
        >>> node = snncore.compat.spikingjelly.neuron.MultiStepLIFNode()
        >>> node(torch.rand(4, 2, 8)).shape
        torch.Size([4, 2, 8])
    """

    def __init__(
        self,
        tau: Any = 2.0,
        decay_input: bool = True,
        v_threshold: Any = 1.0,
        v_reset: Any = 0.0,
        surrogate_function: SurrogateFunction = surrogate.Sigmoid(),
        detach_reset: bool = False,
        backend: str = "torch",
        lava_s_cale: int = 64,
    ) -> None:
        firing = (v_threshold, v_reset, surrogate_function, detach_reset)
        super().__init__(tau, decay_input, *firing, backend=backend)
        self._add_memories()


class MultiStepParametricLIFNode(_MultiStep, ParametricLIFNode):
    """`ParametricLIFNode` on `[T, ...]`.

    Example:
        >>> node = snncore.compat.spikingjelly.neuron.MultiStepParametricLIFNode()
        >>> node(torch.rand(4, 2, 8)).shape
        torch.Size([4, 2, 8])
    """

    def __init__(
        self,
        init_tau: float = 2.0,
        decay_input: bool = True,
        v_threshold: Any = 1.0,
        v_reset: Any = 0.0,
        surrogate_function: SurrogateFunction = surrogate.Sigmoid(),
        detach_reset: bool = False,
        backend: str = "torch",
    ) -> None:
        firing = (v_threshold, v_reset, surrogate_function, detach_reset)
        super().__init__(init_tau, decay_input, *firing, backend=backend)
        self._add_memories()


class MultiStepEIFNode(_MultiStep, EIFNode):
    """`EIFNode` on `[T, ...]`.

    Example:
        >>> node = snncore.compat.spikingjelly.neuron.MultiStepEIFNode()
        >>> node(torch.rand(4, 2, 8)).shape
        torch.Size([4, 2, 8])
    """

    def __init__(
        self,
        tau: Any = 2.0,
        delta_T: Any = 1.0,
        theta_rh: Any = 0.8,
        v_threshold: Any = 1.0,
        v_rest: Any = 0.0,
        v_reset: Any = -0.1,
        surrogate_function: SurrogateFunction = surrogate.Sigmoid(),
        detach_reset: bool = False,
        backend: str = "torch",
    ) -> None:
        firing = (v_threshold, v_rest, v_reset, surrogate_function, detach_reset)
        super().__init__(tau, delta_T, theta_rh, *firing, backend=backend)
        self._add_memories()
