"""SpikingJelly's container for ordinary layers. Its other layers work beside our neurons."""

from torch import Tensor, nn

from snncore.compat.spikingjelly._missing import explaining_absence
from snncore.compat.spikingjelly.functional import seq_to_ann_forward

__all__ = ["SeqToANNContainer"]
__getattr__ = explaining_absence(__name__)


class SeqToANNContainer(nn.Sequential):
    """Runs layers that have no state on `[T, batch, ...]`, with time as more of the batch."""

    def forward(self, x_seq: Tensor) -> Tensor:
        """Return the last layer's output, as `[T, batch, ...]`."""
        return seq_to_ann_forward(x_seq, self)
