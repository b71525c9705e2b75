"""Matrix products by cuBLAS, with float32 results from half-precision operands."""

import torch
from torch import Tensor

# Earlier releases refuse to add a half-precision product to a float32 matrix.
_ADDS_TO_FLOAT32 = torch.__version__ >= "2.14"


def matmul_float32(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in float32, for two matrices or two batches of one dtype."""
    return matmul_into(a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=torch.float32), a, b)


def matmul_into(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`out[...] = a @ b`. `out` is float32, or has the operands' dtype."""
    multiply = torch.mm if a.ndim == 2 else torch.bmm
    if out.dtype == a.dtype:
        return multiply(a, b, out=out)
    if a.is_cpu:  # under Triton's interpreter: the CPU has no `out_dtype`
        return multiply(a.float(), b.float(), out=out)
    return multiply(a, b, out_dtype=torch.float32, out=out)


def add_matmul(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`total += a @ b`, for matrices. `total` is float32."""
    if a.dtype == torch.float32:
        return total.addmm_(a, b)
    if a.is_cpu or not _ADDS_TO_FLOAT32:
        return total.add_(matmul_float32(a, b))
    return torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
