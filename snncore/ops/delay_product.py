"""Joins the product of a `DelayLinear` to autograd and to torch's compiler."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from snncore import _torch
from snncore.backends.contract import Request
from snncore.backends.reference import ReferenceBackend
from snncore.backends.selection import Preference, choose, preference_in_code
from snncore.ops.windows import Convolution
from snncore.runtime.autograd import last_derivative, refuse_second_derivative
from snncore.runtime.call_cache import PLAIN_TYPES
from snncore.runtime.history import padded
from snncore.runtime.op_call import is_stored


def delay_product(x: Tensor, kernel: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """Returns the output of a `Convolution`, plus the bias."""
    backend = preference_in_code(None)
    if _needs_torch(x, backend):
        images = padded(x, padding).to(kernel.dtype).permute(1, 2, 0)
        bias = None if bias is None else bias.to(kernel.dtype)
        return functional.conv1d(images, kernel.flip(0).permute(1, 2, 0), bias).permute(2, 0, 1)
    is_watched = (
        is_compiling() or _torch.dispatch_mode_count() or {type(x), type(kernel)} - PLAIN_TYPES
    )
    run: Any = torch.ops.snncore.delay_product.default if is_watched else _Product.apply
    output: Tensor = run(x, kernel, bias, padding, backend)
    return output


def _needs_torch(x: Tensor, backend: str | None) -> bool:
    """Whether a tool must see each operation, or the user has asked for the reference backend."""
    if _torch.is_transformed() or is_stored():
        return True
    if is_compiling():
        return False
    chosen = choose(Preference.resolve(backend), Request(x.device, x.dtype, frozenset()))
    return type(chosen) is ReferenceBackend


def _empty_output(x: Tensor, kernel: Tensor, bias: object, padding: int, backend: object) -> Tensor:
    return kernel.new_empty(
        (x.shape[0] + padding - kernel.shape[0] + 1, x.shape[1], kernel.shape[1])
    )


def _output(
    x: Tensor, kernel: Tensor, bias: Tensor | None, padding: int, backend: str | None
) -> Tensor:
    if not x.numel():
        return _empty_output(x, kernel, bias, padding, backend)
    product = Convolution(x, kernel, padding, Preference.resolve(backend)).output()
    # Autograd refuses to change a Function's result in place if that is a view.
    return product.detach() if bias is None else product.add_(bias.to(kernel.dtype)).detach()


def _empty_gradients(
    incoming: Tensor, x: Tensor, kernel: Tensor, wanted: Sequence[bool], *_: object
) -> list[Tensor]:
    pairs = zip((x, kernel), wanted, strict=True)
    return [each.new_empty(each.shape) for each, is_wanted in pairs if is_wanted]


def _gradients(
    incoming: Tensor,
    x: Tensor,
    kernel: Tensor,
    wanted: Sequence[bool],
    padding: int,
    backend: str | None,
) -> list[Tensor]:
    if not x.numel():
        return [each.zero_() for each in _empty_gradients(incoming, x, kernel, wanted)]
    return Convolution(x, kernel, padding, Preference.resolve(backend)).gradients(incoming, wanted)


def _save(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    x, kernel, _, *ctx.settings = inputs
    ctx.save_for_backward(x, kernel)


def _differentiate(gradients: Callable[..., list[Tensor]], ctx: Any, incoming: Tensor) -> Any:
    *wanted, wants_bias = ctx.needs_input_grad[:3]

    def run(given: Sequence[Any], _: object) -> tuple[Tensor, ...]:
        return tuple(gradients(*given, wanted, *ctx.settings))

    found = iter(last_derivative(run, [incoming, *ctx.saved_tensors]) if any(wanted) else ())
    dx, dkernel = (next(found) if is_wanted else None for is_wanted in wanted)
    return dx, dkernel, incoming.sum((0, 1)) if wants_bias else None, None, None


class _Product(torch.autograd.Function):
    """For an eager call, which the op would cost more time than its kernels do."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs, None)
        return _output(*inputs)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        return _differentiate(_gradients, ctx, incoming)


_forward = torch.library.custom_op("snncore::delay_product", _output, mutates_args=())
_backward = torch.library.custom_op("snncore::delay_product_backward", _gradients, mutates_args=())
_forward.register_fake(_empty_output)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(lambda *given: _differentiate(_backward, *given), setup_context=_save)
_backward.register_autograd(refuse_second_derivative)
