from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.kept_scores import may_keep
from tilefuse.ops.library import Kernel, empty_gradients, with_backward
from tilefuse.utils.checks import check_choice
from tilefuse.utils.distributed import gather_pairs, gather_rows, reduce_share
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
) -> Tensor:
    """`F.cross_entropy(query @ candidates.T / temperature, own_key)`, without the matrix.

    Args:
        query, key: (B, D) each. Row i of `key` is the answer to row i of `query`.
        negatives: (K, D). With them, a query's candidates are its own key and these (MoCo); without them,
            all the keys. Unless they need a gradient, they may be overwritten before the backward pass.
        temperature: a positive number, or a tensor of one element, which gets a gradient.
        symmetric: the keys pick among the queries too, and the two losses are averaged (CLIP).
        reduction: "mean", "sum", or "none" for a loss a pair.
        group: ranks that share their keys as candidates. Each computes the losses of its own rows, and
            reduces them so that the mean over the ranks, which DDP takes, is the whole batch's loss.
        normalize: L2-normalise all rows first. If False, the logits are raw dot products.

    Returns:
        The loss, in float32 (float64 for float64 inputs).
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
        return reference.info_nce(query, key, negatives, temperature=temperature, group=group, **options)

    def pick(anchors: Tensor, partners: Tensor, others: Tensor, skip: tuple[int, int]) -> Tensor:
        return against_negatives(anchors, partners, others, temperature, backend, skip, normalize)

    if negatives is not None:
        losses = pick(query, key, negatives, (0, 0))
    elif not symmetric:
        keys, start = (key, 0) if group is None else gather_rows(key, group)
        losses = pick(query, key, keys, (start, 1))
    else:
        assert group is not None
        queries, keys, start = gather_pairs(query, key, group)
        losses = (pick(query, key, keys, (start, 1)) + pick(key, query, queries, (start, 1))) / 2
    if group is not None:
        return reduce_share(losses, reduction, group)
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
    """CLIP's loss on one device, for checked rows. With `inverse`, `temperature` multiplies the scores."""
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
    """Each query's loss (B,) for picking its key among the negatives.

    With `skip` = (start, span), query i ignores negative j where j // span == (start + i) // span: that is
    where its key and it itself lie among the negatives. A span of 0 ignores none.
    """
    with_mean = torch.is_grad_enabled() and (query.requires_grad or temperature.requires_grad)
    keep = False
    if backend == "triton" and may_keep(negatives):
        reads_out, keep = backends.launchers(backend, "info_nce").plan(query, negatives)
        with_mean = with_mean and reads_out
    return _forward(query, key, negatives, temperature, *skip, normalize, with_mean, keep, backend)[0]


def saved_units(like: Tensor, backend: str, *counts: int) -> Tensor | None:
    """For a fake: the Triton kernels save their unit rows, padded to a multiple of 16 columns."""
    return like.new_empty(*counts, (like.shape[1] + 15) // 16 * 16) if backend == "triton" else None


class _InfoNCE(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, negatives: Tensor, temperature: Tensor, *rest: Any
    ) -> Any:
        outputs = _forward.run(query, key, negatives, temperature, *rest)
        *ctx.options, with_mean, _keep, ctx.backend = rest
        ctx.mark_non_differentiable(*[x for x in outputs[1:] if x is not None])
        ctx.set_materialize_grads(False)
        saved_negatives = negatives if ctx.needs_input_grad[2] else None  # a queue is free to move on
        ctx.save_for_backward(query, key, saved_negatives, temperature, *outputs[1:])
        ctx.has_query_gradient = with_mean or (ctx.backend == "triton" and saved_negatives is not None)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Any:
        if grad is None:
            return (None,) * 10
        needs = ctx.needs_input_grad[:4]
        if (needs[0] or needs[3]) and not ctx.has_query_gradient:
            raise RuntimeError("the gradients of query and temperature need with_mean=True")
        return *_backward(grad, *ctx.saved_tensors, *ctx.options, needs, ctx.backend), *[None] * 6


def _fake(query: Tensor, key: Tensor, negatives: Tensor, temperature: Tensor, *options: Any) -> Any:
    *_, with_mean, keep, _backend = options
    batch, width = query.shape
    empty = partial(empty_float32, query)
    # Each query's softmax-weighted mean of the negatives, from which its gradient follows.
    mean_negative = empty(batch if with_mean else 0, width)
    return empty(batch), empty(3, batch), mean_negative, empty(batch, negatives.shape[0]) if keep else None


def _symmetric_fake(query: Tensor, key: Tensor, temperature: Tensor, *options: Any) -> Any:
    _inverse, normalize, reduction, keep, backend = options
    batch, empty = query.shape[0], partial(empty_float32, query)
    return (
        empty(batch) if reduction == "none" else empty(),
        empty(3, 2 * batch),  # the queries' statistics, then the keys'
        saved_units(query, backend, 2, batch) if normalize else None,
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
_symmetric_backward = Kernel(
    "symmetric_info_nce_backward(Tensor grad, Tensor query, Tensor key, Tensor temperature,"
    f" Tensor statistics, Tensor? units, Tensor? scores, {_SYMMETRIC_OPTIONS}, bool[] needs, str backend)"
    " -> (Tensor?, Tensor?, Tensor?)",
    "symmetric_info_nce.backward",
    lambda grad, *arguments: empty_gradients(arguments[:3], needs=arguments[-2]),
)
_symmetric_forward = with_backward(
    f"symmetric_info_nce(Tensor query, Tensor key, Tensor temperature, {_SYMMETRIC_OPTIONS}, str backend)"
    " -> (Tensor, Tensor, Tensor?, Tensor?)",
    "symmetric_info_nce.forward",
    _symmetric_fake,
    _symmetric_backward,
    gradients=3,
)
