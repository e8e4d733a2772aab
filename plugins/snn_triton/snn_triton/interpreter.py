"""Runs the same source under TRITON_INTERPRET=1, filling the interpreter's gaps with torch."""

import threading
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from snn_triton.expressions import EXP2, LIBDEVICE, RECIPROCAL, TYPES
from snn_triton.writer import without_layouts
from snncore.plugin import Pack, Source, Unpack, narrow, python_function

# The interpreter patches triton.language while it runs, and keeps its grid position in a global.
_running = threading.Lock()


def _wrap(data: torch.Tensor, dtype: Any, like: Any) -> Any:
    return tl.tensor(TensorHandle(data.numpy(), dtype), tl.block_type(dtype, like.type.shape))


def _through_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def call(*blocks: Any) -> Any:
        result = function(*(torch.tensor(block.handle.data) for block in blocks))
        return _wrap(result, blocks[0].dtype, blocks[0])

    return call


# The interpreter has no libdevice.
_libdevice = types.SimpleNamespace(
    **{name: _through_torch(getattr(torch, name, torch.round)) for name in LIBDEVICE}
)


_APPROXIMATED = {RECIPROCAL: torch.reciprocal, EXP2: torch.exp2}
_TORCH_DTYPES = {
    getattr(tl, kind.in_source.removeprefix("tl.")): dtype for dtype, kind in TYPES.items()
}


def _convert(block: Any, dtype: Any) -> Any:
    """Rounds to nearest, as a GPU does. The interpreter would truncate to bfloat16 and float8."""
    values = torch.tensor(block.handle.data).view(_TORCH_DTYPES[block.dtype])
    values = narrow(values, _TORCH_DTYPES[dtype])
    if values.dtype not in (torch.float32, torch.float16):  # NumPy holds the others as bits.
        values = values.view(torch.uint8 if values.itemsize == 1 else torch.uint16)
    return _wrap(values, dtype, block)


def _range(*bounds: Any) -> range:
    """Replaces `range`. Before Triton 3.7, the interpreter's own fails with NumPy 2.4."""
    return range(*(b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds))


def _splat(kind: Any, scalar: Any) -> Any:
    """Broadcasts a scalar. A comparison's result becomes a bool, as Triton 3.9 needs of a mask."""
    if scalar.data.dtype == np.bool_:
        scalar = TensorHandle(scalar.data, tl.int1)
    return type(interpreter_builder).create_splat(interpreter_builder, kind, scalar)


def interpret(source: Source, blocks: int) -> Callable[..., None]:
    names = {
        "tl": tl,
        "jit": lambda function: function,
        "libdevice": _libdevice,
        "to_single": lambda block: block.to(tl.float32),
        "convert": _convert,
        "rounded": lambda block, dtype: _convert(_convert(block, dtype), tl.float32),
        "multiply_add": _through_torch(lambda a, b, c: (a.double() * b + c).float()),
        "approximate": lambda code, block: _through_torch(_APPROXIMATED[code])(block),
    }
    with python_function(without_layouts(source), names) as function:
        kernel = triton.jit(function)
        return interpreted(kernel, blocks, source.sizes, {})


def interpreted(
    kernel: Any, blocks: int, sizes: tuple[int, ...], constants: dict[str, Any]
) -> Callable[..., None]:
    # `rewrite` also reads the source, which is gone by the first launch.
    kernel.rewrite().__globals__["range"] = _range

    def run(*arguments: object) -> None:
        with (
            _running,
            mock.patch.object(interpreter_builder, "create_splat", _splat),
            mock.patch.object(triton.runtime.interpreter, "range", _range, create=True),  # tl.range
            np.errstate(all="ignore"),  # Masked neurons compute on zeros.
        ):
            kernel[(blocks,)](*arguments, *sizes, **constants)

    return run


def on_words(task: Pack | Unpack, run: Callable[..., object]) -> Callable[..., object]:
    """Passes the spikes as integers, since the interpreter types a pointer by its tensor."""
    if isinstance(task, Pack):
        return lambda spikes, *others: run(task.words(spikes), *others)
    return lambda bits, spikes: run(bits, task.words(spikes))
