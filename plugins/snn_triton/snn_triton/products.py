"""Shares a `SpikeProduct` out among GPU threads."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from snn_triton import product_kernels
from snn_triton.tasks import Launch, _launch, _pointers
from snncore.plugin import SpikeProduct

_Run = Callable[..., object]
_MULTIPROCESSORS = 132  # Of an H100.
_DEPTH_OF_A_START = 256  # A block takes as long to start and to store as to sum this many terms.
_SPLIT_BLOCK = 2048


class _Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    threads: int
    stages: int


class _Plan(NamedTuple):
    """How the kernel runs a task."""

    is_turned: bool  # Whether it computes `b.mT @ a.mT`.
    splits_ahead: bool  # Whether another kernel first writes the planes of the right operand.
    tile: _Tile


class _Matrices(NamedTuple):
    """A tensor as the kernel sees it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_aligned: bool

    def turned(self) -> "_Matrices":
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in self[:2])
        return _Matrices(shape, strides, self.is_aligned)

    @property
    def by_rows(self) -> bool:
        return self.strides[-1] == 1

    @property
    def stride(self) -> int:
        """That of the matrices' other axis."""
        return self.strides[-2 if self.by_rows else -1]

    @property
    def batch_strides(self) -> tuple[int, ...]:
        return (0, 0, 0, *self.strides[:-2])[-3:]

    @property
    def extent(self) -> int:
        """The number of elements from its first to its last."""
        return 1 + sum(map(operator.mul, self.shape, self.strides)) - sum(self.strides)

    def pointer(self, dtype: torch.dtype = torch.float32) -> list[tuple[str, int]]:
        return _pointers(dtype) if self.is_aligned else _pointers(dtype, alignment=1)


def _matrices(task: SpikeProduct, is_turned: bool) -> tuple[_Matrices, _Matrices, _Matrices]:
    *batch, rows, columns = task.shape
    a = _Matrices((*batch, rows, task.depth), *task.a)
    b = _Matrices((*batch, task.depth, columns), *task.b)
    c = _Matrices(task.shape, *task.product)
    return (b.turned(), a.turned(), c.turned()) if is_turned else (a, b, c)


def _plan(task: SpikeProduct) -> _Plan:
    """Only the left operand reaches the tensor cores from registers, where a split costs least."""
    *batch, rows, columns = task.shape
    is_deep, is_turned = task.depth > max(rows, columns), columns > rows
    if is_deep and sum(task.is_exact) == 1:
        is_turned = task.is_exact[0]
    _, b, c = _matrices(task, is_turned)
    rows, columns = c.shape[-2:]
    if batch or min(rows, columns) <= 64:
        narrow = _Tile(64, min(max(next_power_of_2(columns), 16), 64), 32, 128, 3)
        return _Plan(is_turned, False, narrow)
    if is_deep or task.is_exact[not is_turned] or b.extent > math.prod(b.shape):
        return _Plan(is_turned, False, _Tile(128, 128, 64 if any(task.is_exact) else 32, 256, 3))
    tile = _Tile(128, 128, 64, 256, 3) if any(task.is_exact) else _Tile(64, 128, 64, 128, 2)
    return _Plan(is_turned, True, tile)


def _span(tiles: int, tile: _Tile, depth: int) -> int:
    """The depth of one part. A product with few tiles takes enough parts to fill the GPU."""
    at_once = _MULTIPROCESSORS * 256 // tile.threads

    def time(span: int) -> int:
        parts = math.ceil(depth / span)
        return math.ceil(tiles * parts / at_once) * (span + _DEPTH_OF_A_START * min(parts, 2))

    return min((math.ceil(depth / (64 * parts)) * 64 for parts in range(1, at_once + 1)), key=time)


def _multiple(size: int) -> int:
    """A divisor to compile for. It is coarse, so that most sizes share a kernel."""
    return 8 if size % 8 == 0 else 4 if size % 4 == 0 else 1


def build(task: SpikeProduct, prepare: Callable[[Launch], _Run]) -> _Run:
    is_turned, splits_ahead, tile = _plan(task)
    a, b, c = _matrices(task, is_turned)
    a_exact, b_exact = task.is_exact[:: -1 if is_turned else 1]
    *batch, rows, columns = c.shape
    tiles = math.prod(batch) * cdiv(rows, tile.rows) * cdiv(columns, tile.columns)
    parts = cdiv(task.depth, span := _span(tiles, tile, task.depth))
    planes = (1 if b_exact else 3) * b.extent
    sizes = (
        *(rows, columns, task.depth, span, a.stride, b.stride, c.stride, b.extent * splits_ahead),
        *(*a.batch_strides, *b.batch_strides, *c.batch_strides),
    )
    counts = (*(1, 1, *batch)[-2:], math.prod(batch), c.extent * (parts > 1))
    constants: dict[str, Any] = {
        "A_EXACT": a_exact,
        "B_EXACT": b_exact,
        "BIAS_AXIS": int(not is_turned) if task.has_bias else -1,
        **{f"{name}_BY_ROWS": each.by_rows for name, each in zip("ABC", (a, b, c), strict=True)},
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "DEPTH": tile.depth,
        "STAGES": tile.stages,
    }
    right = _pointers(torch.bfloat16) if splits_ahead else b.pointer()
    multiply = prepare(
        _launch(
            product_kernels.product,
            tiles * parts,
            max(a.extent, planes, parts * c.extent),
            [*a.pointer(), *right, *c.pointer(), *_pointers(torch.float32, alignment=1)],
            (*sizes, *counts),
            constants,
            multiples=[*map(_multiple, sizes), 1, 1, 1, _multiple(counts[-1])],
            threads=tile.threads,
        )
    )
    split = prepare(_split(b, b_exact)) if splits_ahead else None

    def run(left: Tensor, right: Tensor, product: Tensor, bias: Tensor | None = None) -> None:
        if is_turned:
            left, right = right, left
        if split:
            split(right, right := right.new_empty(planes, dtype=torch.bfloat16))
        written = product
        if parts > 1:
            written = product.new_empty_strided((parts, *task.shape), (c.extent, *product.stride()))
        multiply(left, right, written, left if bias is None else bias)
        if parts > 1:
            torch.sum(written, 0, out=product)

    return run


def _split(x: _Matrices, is_exact: bool) -> Launch:
    pointers, count = [*x.pointer(), *_pointers(torch.bfloat16)], x.extent
    given = (pointers, [count], {"EXACT": is_exact, "BLOCK": _SPLIT_BLOCK})
    blocks = cdiv(count, _SPLIT_BLOCK)
    return _launch(product_kernels.split, blocks, 3 * count, *given, multiples=[_multiple(count)])
