"""InfoNCE against given negatives, and both ways within a batch.

Against negatives, the forward pass reads out each query's mean negative. The queries' gradient follows from
that, so the backward pass reads the negatives only if they need a gradient themselves.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilefuse.dtypes import empty_float32
from tilefuse.kernels import contrastive, softmax
from tilefuse.kernels.softmax_backward import pull
from tilefuse.kernels.softmax_tiles import Skip, flipped
from tilefuse.kernels.tiles import Scalar, matrix
from tilefuse.kernels.unit_rows import empty_units, normalize_into

_OWN_PARTNER = Skip(span=1)


def forward(
    query: Tensor,
    key: Tensor,
    negatives: Tensor,
    temperature: Scalar,
    skip_start: int,
    skip_span: int,
    normalize: bool,
    with_mean: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    count, width = query.shape
    if normalize:
        query, key, negatives = _units(query, key, negatives)
    candidates = matrix(negatives)
    skip = Skip(skip_span, anchor_start=skip_start) if skip_span else None
    partials = softmax.sweep(
        matrix(query), candidates, candidates if with_mean else None, temperature, skip=skip
    )
    losses, mean = empty_float32(query, count), empty_float32(query, count if with_mean else 0, width)
    return (
        losses,
        contrastive.write_losses(losses, partials, query, key, temperature, mean_negative=mean),
        mean,
    )


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    negatives: Tensor | None,
    temperature: Scalar,
    statistics: Tensor,
    mean_negative: Tensor,
    skip_start: int,
    skip_span: int,
    normalize: bool,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    row_maxes, weights, misses = contrastive.weigh(statistics, grad)
    # With no mean negatives, only the keys' gradient is right, and only that is asked for.
    grad_query, grad_key, grad_temperature = _pair_gradients(
        query,
        key,
        (mean_negative[None], None),
        misses[:, None],
        temperature,
        normalize,
        (*needs[:2], needs[3]),
    )
    grad_negatives = None
    if needs[2]:
        assert negatives is not None
        anchors, queries = map(matrix, _units(negatives, query) if normalize else (negatives, query))
        skip = Skip(skip_span, candidate_start=skip_start) if skip_span else None
        pulls = pull(anchors, queries, queries, temperature, row_maxes, weights, skip=skip)
        grad_negatives = contrastive.negatives_gradient(negatives, pulls[:, 0], temperature, normalize)
    return grad_query, grad_key, grad_negatives, grad_temperature


def symmetric_forward(
    query: Tensor, key: Tensor, temperature: Scalar, normalize: bool
) -> tuple[Tensor, Tensor]:
    both = _stacked(query, key, normalize)
    partials = softmax.sweep(matrix(both), flipped(both), None, temperature, batches=2, skip=_OWN_PARTNER)
    losses, rows = empty_float32(query, 2, len(query)), both.flatten(0, 1)
    statistics = contrastive.write_losses(
        losses, partials, rows, rows, temperature, shift=len(query), cosines=normalize
    )
    return losses, statistics


def symmetric_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    temperature: Scalar,
    statistics: Tensor,
    normalize: bool,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    both = _stacked(query, key, normalize)
    anchors, others = matrix(both), flipped(both)
    row_maxes, weights, misses = contrastive.weigh(statistics.unflatten(1, (2, -1)), grad)
    pulls = pull(
        anchors,
        others,
        others,
        temperature,
        row_maxes,
        weights,
        2,
        _OWN_PARTNER,
        mutual=True,
        cosines=normalize,
    )
    return _pair_gradients(query, key, (pulls[:, 0], pulls[:, 1]), misses.T, temperature, normalize, needs)


def _units(*sources: Tensor) -> tuple[Tensor, ...]:
    targets = tuple(empty_units(source, len(source)) for source in sources)
    normalize_into(sources, targets)
    return targets


def _stacked(query: Tensor, key: Tensor, normalize: bool) -> Tensor:
    if not normalize:
        return torch.stack([query, key])
    both = empty_units(query, 2, len(query))
    normalize_into((query, key), both.unbind())
    return both


def _pair_gradients(
    query: Tensor,
    key: Tensor,
    pulls: tuple[Tensor, Tensor | None],
    misses: Tensor,
    temperature: Scalar,
    normalize: bool,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    if not any(needs):
        return None, None, None
    grad_query, grad_key = gradients = query.new_empty(query.shape), key.new_empty(key.shape)
    slopes = contrastive.write_pair_gradients(gradients, (query, key), pulls, misses, temperature, normalize)
    return (
        grad_query if needs[0] else None,
        grad_key if needs[1] else None,
        slopes.sum() if needs[2] else None,
    )
