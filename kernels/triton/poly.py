"""`c0 + z * (c1 + z * (c2 + z * c3))`, a cubic for each column, and its gradients in one pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch
from tilefuse.kernels.splits import split_count, sum_partials
from tilefuse.kernels.tiles import Matrix, block_range, load, matrix, optional_matrix, store, to_int64
from tilefuse.utils.dtypes import promoted

_TILES = Table(Settings(4, 1))


def forward(z: Tensor, coefficients: Tensor) -> Tensor:
    values = z.new_empty(z.shape, dtype=promoted(z, coefficients))
    down, across, shape = _tiling(z, 4096)
    launch(_poly_kernel, (down * across,), _TILES, matrix(z), matrix(coefficients), matrix(values), **shape)
    return values


def backward(
    grad: Tensor, z: Tensor, coefficients: Tensor, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    splits, across, shape = _tiling(z, 1024)  # small, as each element needs four accumulators
    grad_z = z.new_empty(z.shape) if needs[0] else None
    partials = None
    if needs[1]:
        splits = split_count(splits, across, z.device, resident=4)
        partials = z.new_empty(splits, *coefficients.shape, dtype=torch.float32)
    operands = map(optional_matrix, (grad, z, coefficients, grad_z, partials))
    launch(_poly_backward_kernel, (splits * across,), _TILES, *operands, splits, **shape)
    return grad_z, sum_partials(partials, coefficients.dtype)


def _tiling(z: Tensor, elements: int) -> tuple[int, int, dict[str, int]]:
    """The number of tiles down and across, and their shape."""
    columns = block_size(z.shape[1], 128, minimum=4)
    rows = elements // columns
    return ceil_div(z.shape[0], rows), ceil_div(z.shape[1], columns), {"BLOCK_M": rows, "BLOCK_N": columns}


@triton.jit
def load_cubic(cubics: Matrix, neurons: tl.tensor) -> tl.tuple:
    """These neurons' c0 to c3, each a float32 row."""
    even, odd = tl.split(
        tl.reshape(load(cubics, neurons, tl.arange(0, 4)).to(tl.float32), (neurons.shape[0], 2, 2))
    )
    c0, c2 = tl.split(even)
    c1, c3 = tl.split(odd)
    return c0[None, :], c1[None, :], c2[None, :], c3[None, :]


@triton.jit
def value(z: tl.tensor, c: tl.tuple) -> tl.tensor:
    """p(z), for a float32 tile with a column for each neuron."""
    return c[0] + z * (c[1] + z * (c[2] + z * c[3]))


@triton.jit
def slope(z: tl.tensor, c: tl.tuple) -> tl.tensor:
    return c[1] + z * (2 * c[2] + z * (3 * c[3]))


@triton.jit
def curvature(z: tl.tensor, c: tl.tuple) -> tl.tensor:
    return 2 * c[2] + z * (6 * c[3])


@triton.jit
def column_sums(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """Four tiles' sums over their rows, as (columns, 4), by one reduction."""
    stacked = tl.join(tl.join(first, third), tl.join(second, fourth))
    return tl.reshape(tl.sum(stacked, 0), (first.shape[1], 4))


@triton.jit
def _poly_kernel(
    z: Matrix, cubics: Matrix, values: Matrix, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    across = tl.cdiv(z.columns, BLOCK_N)
    rows, neurons = (
        block_range(to_int64(tl.program_id(0) // across), BLOCK_M),
        block_range(tl.program_id(0) % across, BLOCK_N),
    )
    z_tile = load(z, rows, neurons).to(tl.float32)
    store(values, rows, neurons, value(z_tile, load_cubic(cubics, neurons)))


@triton.jit
def _poly_backward_kernel(
    grad: Matrix,
    z: Matrix,
    cubics: Matrix,
    grad_z: Matrix | None,
    partials: Matrix | None,
    splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    across = tl.cdiv(z.columns, BLOCK_N)
    split, neurons = tl.program_id(0) // across, block_range(tl.program_id(0) % across, BLOCK_N)
    cubic = load_cubic(cubics, neurons)
    constant = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    linear, square, cube = constant, constant, constant
    for block in tl.range(split, tl.cdiv(to_int64(z.rows), BLOCK_M), splits, num_stages=3):
        rows = block_range(to_int64(block), BLOCK_M)
        grad_tile, z_tile = load(grad, rows, neurons).to(tl.float32), load(z, rows, neurons).to(tl.float32)
        if grad_z is not None:
            store(grad_z, rows, neurons, grad_tile * slope(z_tile, cubic))
        constant += grad_tile
        linear += grad_tile * z_tile
        square += grad_tile * z_tile * z_tile
        cube += grad_tile * z_tile * z_tile * z_tile
    if partials is not None:
        store(partials, neurons, tl.arange(0, 4), column_sums(constant, linear, square, cube), split)
