from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.kept_scores import may_keep
from tilefuse.ops.library import Kernel, empty_gradients
from tilefuse.utils.checks import check_choice
from tilefuse.utils.distributed import ddp_reduce, gather_pairs, gather_rows
from tilefuse.utils.dtypes import empty_float32, matmul_operands


def info_nce(
    query: Tensor,
    key: Tensor,
    negatives: Tensor | None = None,
    *,
    temperature: float | Tensor = 0.07,
    symmetric: bool = False,
    reduction: str = "mean",
    group: "torch.distributed.ProcessGroup | None" = None,
    normalize: bool = True,
    in_batch: bool = False,
) -> Tensor:
    """The InfoNCE loss of MoCo and CLIP, without storing the matrix of logits.

    This is `F.cross_entropy(query @ candidates.T / temperature, positives)`, where row i of `key` is the
    positive for row i of `query`. The candidates are:

    - by default, all the keys;
    - with `negatives`, the query's own key and the negatives (MoCo);
    - with `negatives` and `in_batch=True`, all the keys and the negatives (retrieval with hard negatives);
    - with `symmetric=True`, all the keys, and the loss is averaged with that of the keys against all the
      queries (CLIP).

    All tensors get gradients, and share one dtype. Memory is linear in the inputs; on a GPU the logits may
    be kept while they fit `memory_budget`.

    Paper: van den Oord et al., 2018, "Representation Learning with Contrastive Predictive Coding".

    Args:
        query: (B, D).
        key: (B, D).
        negatives: (K, D). Unless they need a gradient, they may be overwritten before the backward pass,
            as a queue is. Not allowed with `symmetric`.
        temperature: a number from 1e-30 to 1e30, or a positive, finite tensor of one element.
        symmetric: average the losses of both directions.
        reduction: "mean", "sum" or "none".
        group: a process group. "All the keys" are then those of all its ranks; `negatives` are never
            gathered. Each rank computes the losses of its own rows. Batch sizes may differ between ranks.
            Each rank's loss is weighted so that the mean over the ranks, which DDP takes, is the global
            batch's loss.
        normalize: L2-normalise all rows first, as `F.normalize` does. If False, the logits are raw dot
            products.
        in_batch: the other keys stay candidates when `negatives` are given.

    Returns:
        The loss, in float32 (float64 for float64 inputs). With "none" it is (B,).

    Example:
        >>> import torch, tilefuse
        >>> query = key = torch.eye(8)[:2]
        >>> queue = torch.eye(8)[2:]
        >>> loss = tilefuse.info_nce(query, key, queue, temperature=1.0)
        >>> round(loss.item(), 3)  # log(1 + 6 / e)
        1.165
        >>> tilefuse.info_nce(query, key, symmetric=True, reduction="none").shape
        torch.Size([2])
    """
    arguments = checks.Arguments()
    arguments.floats("query", query, "B", "D")
    arguments.floats("key", key, "B", "D")
    arguments.optional_floats("negatives", negatives, "K", "D")
    if symmetric and negatives is not None:
        raise ValueError("symmetric=True takes its candidates from the batch, so negatives must be None")
    check_choice("reduction", reduction, checks.REDUCTIONS)
    query, key, negatives = matmul_operands(query=query, key=key, negatives=negatives)

    form = " symmetric" if symmetric else ""
    backend = backends.choose("info_nce", query, negatives, form=form, across_ranks=group is not None)
    if symmetric and group is None and backend != "reference":
        return symmetric_loss(query, key, temperature, backend, normalize=normalize, reduction=reduction)
    temperature = checks.temperature(temperature, query)
    if backend == "reference":
        if negatives is not None and not normalize:
            negatives = negatives.clone()  # the product saves it, and a queue is free to move on
        options: dict[str, Any] = {"symmetric": symmetric, "reduction": reduction, "normalize": normalize}
        return reference.info_nce(
            query, key, negatives, temperature=temperature, group=group, in_batch=in_batch, **options
        )

    def losses_against(anchors: Tensor, positives: Tensor, others: Tensor, skip: tuple[int, int]) -> Tensor:
        return against_negatives(anchors, positives, others, temperature, backend, skip, normalize)

    if negatives is not None and not in_batch:
        losses = losses_against(query, key, negatives, (0, 0))
    elif not symmetric:
        keys, start = (key, 0) if group is None else gather_rows(key, group)
        candidates = keys if negatives is None else torch.cat([keys, negatives])
        losses = losses_against(query, key, candidates, (start, 1))
    else:
        assert group is not None
        queries, keys, start = gather_pairs(query, key, group)
        losses = (
            losses_against(query, key, keys, (start, 1)) + losses_against(key, query, queries, (start, 1))
        ) / 2
    if group is not None:
        return ddp_reduce(losses, reduction, group)
    return losses if reduction == "none" else getattr(losses, reduction)()


def symmetric_loss(
    query: Tensor,
    key: Tensor,
    temperature: float | Tensor,
    backend: str,
    *,
    normalize: bool,
    reduction: str = "mean",
    inverse: bool = False,
) -> Tensor:
    """CLIP's loss on one rank, for checked inputs. With `inverse`, `temperature` is a scale: 1 / T."""
    name = "logit_scale" if inverse else "temperature"
    temperature = checks.temperature(temperature, query, name, kernel_asserts=backend == "triton")
    keep = backend == "triton" and may_keep(query, key)
    keep = keep and backends.launchers(backend, "symmetric_info_nce").keeps_scores(query)
    return _symmetric_forward(query, key, temperature, inverse, normalize, reduction, keep, backend)[0]


def against_negatives(
    query: Tensor,
    key: Tensor,
    negatives: Tensor,
    temperature: Tensor,
    backend: str,
    skip: tuple[int, int],
    normalize: bool = True,
) -> Tensor:
    """Each query's cross-entropy (B,) over its key, which is the positive, and the negatives.

    With `skip = (start, span)`, query i ignores negative j where `j // span == (start + i) // span`. That
    masks out its own key, and itself, when they are among the negatives. A span of 0 masks nothing.
    """
    with_mean = torch.is_grad_enabled() and (query.requires_grad or temperature.requires_grad)
    keep = False
    if backend == "triton" and may_keep(negatives):
        computes_mean, keep = backends.launchers(backend, "info_nce").plan(query, negatives)
        with_mean = with_mean and computes_mean
    return _forward(query, key, negatives, temperature, *skip, normalize, with_mean, keep, backend)[0]


def empty_unit_rows(like: Tensor, backend: str, *counts: int) -> Tensor | None:
    """The fake of the L2-normalised rows that Triton saves, padded to a multiple of 16 columns."""
    return like.new_empty(*counts, (like.shape[1] + 15) // 16 * 16) if backend == "triton" else None


class _InfoNCE(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        negatives: Tensor,
        temperature: Tensor,
        skip_start: int,
        skip_span: int,
        normalize: bool,
        with_mean: bool,
        keep: bool,
        backend: str,
    ) -> Any:
        # Saved only for their own gradient, so that a queue may be overwritten before the backward pass.
        saved_negatives = negatives if ctx.needs_input_grad[2] else None
        # An exported graph may have been traced with inputs that needed no gradient, and so without the mean.
        from_negatives = backend == "triton" and saved_negatives is not None
        missing = (
            not with_mean and not from_negatives and (ctx.needs_input_grad[0] or ctx.needs_input_grad[3])
        )
        losses, statistics, mean_negative, scores = _forward.run(
            query,
            key,
            negatives,
            temperature,
            skip_start,
            skip_span,
            normalize,
            with_mean or missing,
            keep,
            backend,
        )
        ctx.save_for_backward(query, key, saved_negatives, temperature, statistics, mean_negative, scores)
        ctx.options, ctx.backend = (skip_start, skip_span, normalize), backend
        if missing:
            mean_negative = empty_float32(query, 0, query.shape[1])  # the shape that the graph expects
        ctx.mark_non_differentiable(*[x for x in (statistics, mean_negative, scores) if x is not None])
        ctx.set_materialize_grads(False)
        return losses, statistics, mean_negative, scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Any:
        if grad is None:
            return (None,) * 10
        needs = ctx.needs_input_grad[:4]  # query, key, negatives, temperature
        return *_backward(grad, *ctx.saved_tensors, *ctx.options, needs, ctx.backend), *(None,) * 6


class _SymmetricInfoNCE(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        temperature: Tensor,
        inverse: bool,
        normalize: bool,
        reduction: str,
        keep: bool,
        backend: str,
    ) -> Any:
        loss, statistics, unit_rows, scores = _symmetric_forward.run(
            query, key, temperature, inverse, normalize, reduction, keep, backend
        )
        ctx.save_for_backward(query, key, temperature, statistics, unit_rows, scores)
        ctx.options, ctx.backend = (inverse, normalize, reduction, keep), backend
        ctx.mark_non_differentiable(*[x for x in (statistics, unit_rows, scores) if x is not None])
        ctx.set_materialize_grads(False)
        return loss, statistics, unit_rows, scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Any:
        if grad is None:
            return (None,) * 8
        needs = ctx.needs_input_grad[:3]  # query, key, temperature
        return *_symmetric_backward(grad, *ctx.saved_tensors, *ctx.options, needs, ctx.backend), *(None,) * 5


def _fake(query: Tensor, key: Tensor, negatives: Tensor, temperature: Tensor, *options: Any) -> Any:
    *_, with_mean, keep, _backend = options
    batch, width = query.shape
    empty = partial(empty_float32, query)
    # Each query's softmax-weighted mean of the negatives, from which the backward pass gets its gradient.
    mean_negative = empty(batch if with_mean else 0, width)
    return empty(batch), empty(3, batch), mean_negative, empty(batch, negatives.shape[0]) if keep else None


def _symmetric_fake(query: Tensor, key: Tensor, temperature: Tensor, *options: Any) -> Any:
    _inverse, normalize, reduction, keep, backend = options
    batch, empty = query.shape[0], partial(empty_float32, query)
    return (
        empty(batch) if reduction == "none" else empty(),
        empty(3, 2 * batch),  # the queries' statistics, then the keys'
        empty_unit_rows(query, backend, 2, batch) if normalize else None,
        empty(batch, batch) if keep else None,
    )


_forward = Kernel(
    "info_nce(Tensor query, Tensor key, Tensor negatives, Tensor temperature, SymInt skip_start,"
    " int skip_span, bool normalize, bool with_mean, bool keep, str backend)"
    " -> (Tensor, Tensor, Tensor, Tensor?)",
    "info_nce.forward",
    _fake,
    _InfoNCE.apply,
)
_backward = Kernel(
    "info_nce_backward(Tensor grad, Tensor query, Tensor key, Tensor? negatives, Tensor temperature,"
    " Tensor statistics, Tensor mean_negative, Tensor? scores, SymInt skip_start, int skip_span,"
    " bool normalize, bool[] needs, str backend) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    "info_nce.backward",
    lambda grad, *arguments: empty_gradients(arguments[:4], needs=arguments[-2]),
)
_SYMMETRIC_OPTIONS = "bool inverse, bool normalize, str reduction, bool keep"
_symmetric_forward = Kernel(
    f"symmetric_info_nce(Tensor query, Tensor key, Tensor temperature, {_SYMMETRIC_OPTIONS}, str backend)"
    " -> (Tensor, Tensor, Tensor?, Tensor?)",
    "symmetric_info_nce.forward",
    _symmetric_fake,
    _SymmetricInfoNCE.apply,
)
_symmetric_backward = Kernel(
    "symmetric_info_nce_backward(Tensor grad, Tensor query, Tensor key, Tensor temperature,"
    f" Tensor statistics, Tensor? units, Tensor? scores, {_SYMMETRIC_OPTIONS}, bool[] needs, str backend)"
    " -> (Tensor?, Tensor?, Tensor?)",
    "symmetric_info_nce.backward",
    lambda grad, *arguments: empty_gradients(arguments[:3], needs=arguments[-2]),
)
