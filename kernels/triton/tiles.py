"""What every kernel does to tiles, written so that a GPU and the interpreter agree.

The interpreter computes wrongly in bfloat16 and truncates when it casts to it. So compute in float32, and let
the inputs' dtype pass only through `load`, `round_to`, `dot` and `store`.

Triton turns an integer argument that equals 1 into a constant, which has no `.to`: use `to_int64`.
It also evaluates parameters' annotations, and knows only its own types, NamedTuples, int and float.
"""

from typing import Any, NamedTuple

from torch import Tensor

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# A temperature. A Python number reaches a kernel by value, which spares the launch that would fill a tensor.
Scalar = float | Tensor


class Matrix(NamedTuple):
    """A strided matrix, or a batch of them, as one argument of a kernel. `matrix` makes one."""

    data: Any
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    batch_stride: int


def matrix(tensor: Tensor) -> Matrix:
    """A (rows, columns) or (batch, rows, columns) tensor of any strides."""
    shape, strides = tensor.shape, tensor.stride()
    # Through tuple's constructor, in half the time of Matrix's own: a small call makes a dozen of these.
    if len(shape) == 2:
        return tuple.__new__(Matrix, (tensor, *shape, *strides, 0))
    return tuple.__new__(Matrix, (tensor, shape[-2], shape[-1], strides[-2], strides[-1], strides[0]))


def optional_matrix(tensor: Tensor | None) -> Matrix | None:
    """Triton compiles away the code for an argument that is None."""
    return None if tensor is None else matrix(tensor)


@triton.jit
def load_scalar(scalar: tl.tensor) -> tl.tensor:
    """A `Scalar` in float32."""
    value = scalar  # the interpreter makes a tensor of a number when it is assigned
    return tl.load(value) if value.dtype.is_ptr() else value


@triton.jit
def to_int64(index: tl.tensor) -> tl.tensor:
    """An index or a constant in 64 bits, before it is multiplied by a stride."""
    return tl.cast(index, tl.int64)


@triton.jit
def block_range(block: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The SIZE indices of this block."""
    return block * SIZE + tl.arange(0, SIZE)


@triton.jit
def _locate(source: Matrix, rows: tl.tensor, columns: tl.tensor, batch: tl.tensor) -> tl.tensor:
    offsets = rows.to(tl.int64)[:, None] * source.row_stride
    offsets += columns.to(tl.int64)[None, :] * source.column_stride
    inside = (rows < source.rows)[:, None] & (columns < source.columns)[None, :]
    return source.data + tl.cast(batch, tl.int64) * source.batch_stride + offsets, inside


@triton.jit
def load(source: Matrix, rows: tl.tensor, columns: tl.tensor, batch: tl.tensor = 0) -> tl.tensor:
    """`source[batch][rows][:, columns]` in its own dtype, with zeros past its ends. No index is negative."""
    pointers, inside = _locate(source, rows, columns, batch)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def store(target: Matrix, rows: tl.tensor, columns: tl.tensor, tile: tl.tensor, batch: tl.tensor = 0) -> None:
    """Writes the part of `tile` that lies inside `target`, rounded to its dtype."""
    pointers, inside = _locate(target, rows, columns, batch)
    tl.store(pointers, round_to(tile, target.data.dtype.element_ty), mask=inside)


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`x.to(dtype)`, rounded to the nearest, ties to even. Use it before any `tl.store` of your own."""
    if INTERPRETED and dtype == tl.bfloat16 and x.dtype != tl.bfloat16:
        exact = x.to(tl.float32)
        bits = exact.to(tl.uint32, bitcast=True)
        bits = tl.where(exact == exact, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + a @ b` in float32, for operands of one dtype. `total` may be None.

    PRECISION is the kernel's parameter of that name, which `launch` fills in.
    """
    if INTERPRETED:
        # A backward pass counts on getting the forward pass's scores again, from tiles of another shape.
        # A GPU gives the same bits. NumPy's float32 product does not, but its float64 one does once rounded.
        exact = tl.dot(a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64), out_dtype=tl.float64)
        result = (exact if total is None else exact + total).to(tl.float32)
    elif a.dtype == tl.float32:
        result = tl.dot(a, b, total, input_precision=PRECISION)
    else:
        result = tl.dot(a, b, total)
    return result
