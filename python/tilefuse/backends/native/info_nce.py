from collections.abc import Sequence

from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native.runtime import empty, gradient, scalar


def forward(
    query: Tensor,
    key: Tensor,
    negatives: Tensor,
    temperature: Tensor,
    skip_start: int,
    skip_span: int,
    normalize: bool,
    with_mean: bool,
    keep: bool,
) -> tuple[Tensor | None, ...]:
    batch, width = query.shape
    outputs = empty((batch,)), empty((3, batch)), empty((batch if with_mean else 0, width))
    inputs = query, key, negatives
    _C.info_nce_forward(*inputs, temperature.item(), skip_start, skip_span, normalize, *outputs)
    return *outputs, None


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    negatives: Tensor | None,
    temperature: Tensor,
    statistics: Tensor,
    mean_negative: Tensor,
    scores: None,
    skip_start: int,
    skip_span: int,
    normalize: bool,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    grads = list(map(gradient, (query, key, negatives), needs))
    grad_temperature = _C.info_nce_backward(
        grad,
        query,
        key,
        negatives,
        temperature.item(),
        skip_start,
        skip_span,
        normalize,
        statistics,
        mean_negative.contiguous(),  # a saved-tensors hook may return other strides
        *grads,
    )
    return *grads, scalar(grad_temperature) if needs[3] else None
