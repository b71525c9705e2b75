"""The precision of the references: products in the inputs' dtype, sums and softmaxes in float32 or wider."""

import torch
import torch.nn.functional as F
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """`x` in float32, unless it is float64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def unit_rows(x: Tensor) -> Tensor:
    """F.normalize, in a dtype that can hold its eps of 1e-12."""
    return F.normalize(widen(x), dim=-1).to(x.dtype)
