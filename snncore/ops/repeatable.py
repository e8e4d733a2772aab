"""Makes a product give the same bits when backward runs it again.

torch remembers cuDNN's algorithms for each thread, and backward has a thread of its own. There a
search could end otherwise. So one thread runs these convolutions, on deterministic algorithms.
"""

import contextvars
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from snncore import _torch
from snncore.backends.layout import geometry
from snncore.backends.product_launch import uses_tf32
from snncore.errors import SnnError

_ATEN = torch.ops.aten
# The sum is there for a product's bias.
_LISTED = {
    _ATEN.add.Tensor,
    *(op.default for op in (_ATEN.mm, _ATEN.addmm, _ATEN.bmm, _ATEN.baddbmm)),
}


class Convolver:
    """The thread that runs the convolutions."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "snncore-convolutions")
        self._known: set[Hashable] = set()  # The calls for which it has chosen an algorithm.
        self.replaced = 0  # How often torch has chosen anew, which it does if memory runs out.

    def run(self, function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        stream = torch.cuda.current_stream(x.device)
        key = x.device, repr([geometry(a) if isinstance(a, Tensor) else a for a in (x, *args)])

        def convolve() -> Tensor:
            with torch.no_grad(), torch.cuda.stream(stream):
                before = _shortages(x.device)
                try:
                    return function(x, *args, **kwargs)
                finally:
                    self.replaced += key in self._known and _shortages(x.device) > before
                    self._known.add(key)

        return self._thread.submit(convolve).result()


convolver = Convolver()


def convolution(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    """`torch.convolution`, with no gradient."""
    if not _is_for_cudnn(x):
        return torch.convolution(x, weight, *others)
    search, tf32 = torch.backends.cudnn.benchmark, uses_tf32(in_convolutions=True)
    flags = {"benchmark": search, "deterministic": True, "cudnn_enabled": True, "allow_tf32": tf32}
    return convolver.run(_torch.convolution_with_flags, x, weight, *others, **flags)


def convolve_into(
    out: Tensor, x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]
) -> None:
    """`conv2d` with no gradient, for three tensors that are channels-last."""
    if not _is_for_cudnn(x):
        out.copy_(functional.conv2d(x, weight, None, stride, padding))
        return
    flags = torch.backends.cudnn.benchmark, True, uses_tf32(in_convolutions=True)
    convolver.run(
        _ATEN.cudnn_convolution.out, x, weight, padding, stride, (1, 1), 1, *flags, out=out
    )


def _is_for_cudnn(x: Tensor) -> bool:
    return x.is_cuda and torch.backends.cudnn.enabled


def _shortages(device: torch.device) -> int:
    return int(torch.cuda.memory_stats_as_nested_dict(device)["num_ooms"])


class Conditions(NamedTuple):
    """All that decides a product's bits, apart from its operands."""

    device: torch.device
    settings: Hashable
    replaced: int

    @staticmethod
    def now(device: torch.device) -> "Conditions":
        on_cpu = (torch.get_num_threads(), torch.backends.mkldnn.enabled)
        own = on_cpu if device.type == "cpu" else torch.backends.cudnn.enabled
        reductions = [read() for read in _torch.REDUCTIONS]
        return Conditions(device, (_torch.precisions(), *reductions, own), convolver.replaced)

    def verify(self) -> None:
        """Call it after a product has run again."""
        now = Conditions.now(self.device)
        if now.settings != self.settings:
            raise SnnError(
                "recompute=True runs products again in backward, but torch's settings for them, "
                "such as TF32, cuDNN or the number of threads, have changed since forward. So "
                "backward could see other spikes. Run both passes under the same settings."
            )
        if now.replaced != self.replaced:
            raise torch.OutOfMemoryError(
                "the GPU had no memory left for the algorithm of a convolution that "
                "recompute=True runs twice, and another could give other spikes. Use a smaller "
                "batch."
            )


class Computation(NamedTuple):
    """`function(*arguments)` has made a new tensor."""

    function: Callable[..., Tensor]
    arguments: Sequence[Any]
    result: Tensor
    version: int


class Products(_torch.DispatchMode):  # type: ignore[misc]
    """Makes the products inside it repeatable, and lists them by their result's storage.

    It sees them after autocast, and after torch has chosen how to fold a batch into a matrix.
    """

    def __init__(self) -> None:
        super().__init__()
        self.computed: dict[object, Computation] = {}

    def run(self, layer: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        token = _products.set(self)
        try:
            with self:
                return layer(*args, **kwargs)
        finally:
            _products.reset(token)

    @_torch.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = convolution if op is _ATEN.convolution.default else op
        result = function(*args, **kwargs or {})
        if not kwargs and (function is convolution or op in _LISTED):
            note(function, args, result)
        return result


_products = contextvars.ContextVar[Products | None]("products", default=None)


def note(function: Callable[..., Tensor], arguments: Sequence[Any], result: Tensor) -> Tensor:
    """Lists a product that has run on our own kernels. Returns its result."""
    if (products := _products.get()) is not None:
        found = Computation(function, arguments, result, _torch.version(result))
        products.computed[result.untyped_storage()] = found
    return result


def repeatably(layer: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    return Products().run(layer, *args, **kwargs)
