"""The converted snnTorch cells that NIR can express: those that reset to 0 and lose no input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from snncore import _torch
from snncore.compat.snntorch_recurrent import RLeaky
from snncore.exchange import steps
from snncore.exchange.exporting.values import Place
from snncore.memory.watching import is_users_hook
from snncore.nn.neuron import Neuron

_RETRAIN = "Train it with reset_mechanism='zero' and reset_delay=False."


def check(place: Place, cell: Any) -> None:
    """Raises unless one of NIR's neurons has the cell's spikes."""
    kind = cell._theirs.__name__
    if kind not in ("Leaky", "Synaptic", "RLeaky"):
        raise place.refusal(
            "resets a step later than NIR's neurons, and drops that step's input",
            "Use snnTorch's Leaky, Synaptic or RLeaky, or snncore.Recurrent.",
        )
    is_patched = cell._is_patched(False) or vars(cell).keys() & {"fire", "mem_reset"}
    if is_patched or cell.inhibition or cell.state_quant:
        raise place.refusal("has inhibition, state_quant or a replaced method", "Leave that out.")
    charge = getattr(cell.state_function, "__qualname__", None)  # Its constructor chose this.
    if cell.reset_mechanism != "zero" or charge != f"{kind}._base_zero":
        raise place.refusal("does not reset to zero, as NIR's neurons do", _RETRAIN)
    # A Leaky resets before it takes the next input, so its delay changes no spike.
    if cell.reset_delay and kind != "Leaky":
        raise place.refusal("resets a step later than NIR's neurons", _RETRAIN)
    if (cell._owner.threshold < 0).any():
        raise place.refusal(
            "has a threshold below 0, where snnTorch resets with no spike", "Keep it at 0 or above."
        )
    if (cell._owner.graded_spikes_factor != 1).any():
        raise place.refusal("has a graded_spikes_factor", "Multiply its output by that instead.")


def dynamics(cell: Any) -> tuple[Callable[..., Any], dict[str, Any], dict[str, Any]]:
    """Returns one of NIR's steps, its parameters and its starts, for a cell that passed `check`."""
    is_synaptic, cell = "syn" in cell._usual_states, cell._owner  # That has the parametrizations.
    firing = {"v_threshold": cell.threshold, "v_reset": 0, "surrogate": cell.spike_grad}
    beta = cell.beta.clamp(0, 1)
    if is_synaptic:
        own = {"alpha": cell.alpha.clamp(0, 1), "beta": beta, "gain": 1, "drift": 0}
        return steps.current_based, own | firing, {"v": 0, "i": 0}
    if (beta == 1).all():
        return steps.integrating, {"gain": 1} | firing, {"v": 0}
    return steps.leaking, {"rate": 1 - beta, "gain": 1, "v_leak": 0} | firing, {"v": 0}


def feedback(place: Place, cell: Any, size: int) -> tuple[Tensor, Tensor | None] | None:
    """Returns the weight and the bias by which `size` neurons feed back, if they do."""
    if not isinstance(cell, RLeaky):
        return None
    layer = cell.recurrent
    is_plain = "forward" not in vars(layer) and not any(map(is_users_hook, _torch.own_hooks(layer)))
    if is_plain and type(layer) is nn.Linear:
        return layer.weight, layer.bias
    if is_plain and type(layer).__name__ == "RecurrentOneToOne":
        return torch.diag(layer.V.flatten().expand(size)), None
    raise place.refusal(
        "feeds back through more than a plain Linear", "Use linear_features or all_to_all=False."
    )


def firing_alone(cell: Any) -> Neuron:
    """Returns a neuron that only applies the cell's surrogate."""
    fire = cell.spike_grad
    return Neuron(lambda x: fire(x))
