"""What the layers that read earlier time steps share."""

from typing import Any

from torch import Tensor
from torch.fx import Proxy

from snncore import _torch
from snncore.errors import check_flag, check_format
from snncore.nn.carrying import Carrier, for_pickle, take_one_step
from snncore.runtime.checks import check_input
from snncore.runtime.fx import as_leaf
from snncore.runtime.history import next_history
from snncore.runtime.lengths import check_lengths
from snncore.runtime.onnx import is_exporting_onnx

HISTORY = "history"  # The name of the one state.
_PICKLE_VERSION = 1


class HistoryLayer(Carrier):
    """A layer whose output depends on its last few inputs. A stateful one carries those."""

    def __init__(self, stateful: bool, batch_first: bool) -> None:
        super().__init__()
        self.stateful, self.batch_first, self._carried = stateful, batch_first, {}

    def _run(self, x: Tensor, history: Tensor | None, lengths: Tensor | None) -> tuple[Tensor, int]:
        """Returns the output, with time first, and the number of earlier steps that it reads."""
        raise NotImplementedError

    def forward(self, x: Tensor, *unused: None, lengths: Tensor | None = None) -> Tensor:
        """Return the output at each step of `x`.

        `lengths` has the number of steps of each sample. After those its output is 0, and its
        history stays.
        """
        if isinstance(x, Proxy):
            return as_leaf(HistoryLayer.forward, self, x)(lengths=lengths)
        # With `dynamo=False`, the ONNX exporter passes the default of `lengths` by position.
        if unused and not (unused[0] is None and is_exporting_onnx()):
            raise TypeError(f"a {type(self).__name__} takes one input. Pass lengths by name.")
        check_input(x, int(self.batch_first))
        if lengths is not None:
            check_lengths(lengths, x, int(self.batch_first))
        x = x.transpose(0, 1) if self.batch_first else x
        history: Any = self._with_carried({}).get(HISTORY) if self.stateful else None
        if history is not None:
            _check_history(history, x)
        output, reach = self._run(x, history, lengths)
        if self.stateful:
            self._carry_named({HISTORY: next_history(history, x, reach, lengths)})
        return output.transpose(0, 1) if self.batch_first else output

    def forward_step(self, x: Tensor) -> Tensor:
        """Take one time step of a stateful layer, on an input that has no time axis."""
        return take_one_step(self, self, (x,))

    def _check_inputs(self, inputs: Any) -> None:
        check_input(inputs[0][None] if isinstance(inputs[0], Tensor) else inputs[0])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("stateful", "batch_first"):
            check_flag(name, value)
        super().__setattr__(name, value)

    def _shown(self, *settings: str) -> str:
        flags = [f"{name}=True" for name in ("stateful", "batch_first") if getattr(self, name)]
        return ", ".join([*settings, *flags])

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _PICKLE_VERSION, "module": for_pickle(self, super().__getstate__())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(f"this {type(self).__name__} was saved", state["version"], _PICKLE_VERSION)
        super().__setstate__(state["module"])


@_torch.outside_jit_trace
def _check_history(history: Tensor, x: Tensor) -> None:
    if history.shape[:-1] != x.shape[1:] or history.device != x.device:
        raise ValueError(
            f"this stateful layer carries steps of the shape {list(history.shape[:-1])} on "
            f"{history.device} from its last call, but one time step of x is {list(x.shape[1:])} "
            f"on {x.device}. Call snncore.reset(model) between sequences."
        )
