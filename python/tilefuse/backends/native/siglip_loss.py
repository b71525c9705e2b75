from collections.abc import Sequence

from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native.runtime import empty, gradient, scalar


def forward(
    a: Tensor,
    b: Tensor,
    scale: Tensor,
    bias: Tensor,
    weights: Tensor | None,
    start: int,
    normalize: bool,
    reduction: str,
    with_sums: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    by_row = empty((3, a.shape[0]))
    sums = [empty(x.shape) if wanted else None for x, wanted in zip((a, b), with_sums, strict=True)]
    _C.siglip_forward(a, b, scale.item(), bias.item(), weights, start, normalize, by_row, *sums)
    if reduction == "none":
        return by_row[0].clone(), by_row, *sums
    total = by_row[0].double().sum().item()
    return scalar(total / a.shape[0] if reduction == "mean" else total), by_row, *sums


def backward(
    grad: Tensor,
    a: Tensor,
    b: Tensor,
    scale: Tensor,
    by_row: Tensor,
    a_sums: Tensor | None,
    b_sums: Tensor | None,
    normalize: bool,
    mean: bool,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    factor = grad.item() / (a.shape[0] if mean else 1)
    grads = list(map(gradient, (a, b), needs))
    for source, sums, out in zip((a, b), (a_sums, b_sums), grads, strict=True):
        if out is not None:
            _C.siglip_backward(sums, factor * scale.item(), source, normalize, out)
    return *grads, *[
        scalar(factor * by_row[i].double().sum().item()) if needs[i + 1] else None for i in (1, 2)
    ]
