from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.info_nce import against_negatives, empty_unit_rows
from tilefuse.ops.kept_scores import may_keep
from tilefuse.ops.library import Kernel, empty_gradients
from tilefuse.utils.checks import check_choice
from tilefuse.utils.distributed import ddp_reduce, gather_rows
from tilefuse.utils.dtypes import empty_float32, matmul_operands


def nt_xent(
    a: Tensor,
    b: Tensor | None = None,
    *,
    temperature: float | Tensor = 0.5,
    reduction: str = "mean",
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """SimCLR's NT-Xent loss, without storing the (2B, 2B) matrix of logits.

    With `z = F.normalize(torch.cat([a, b]))`, this is `F.cross_entropy(z @ z.T / temperature, positives)`
    with the diagonal masked out: each row's positive is the other view of its sample, and its negatives are
    the other 2B - 2 rows. One pair alone gives 0. Memory is linear in the inputs; on a GPU the logits may
    be kept while they fit `memory_budget`.

    Paper: Chen et al., 2020, "A Simple Framework for Contrastive Learning of Visual Representations".

    Args:
        a: (B, D), the first views. Without `b`, (2B, D), where rows 2k and 2k + 1 are a pair.
        b: (B, D), the second views, in the dtype of `a`.
        temperature: a number from 1e-30 to 1e30, or a positive, finite tensor of one element,
            which gets a gradient.
        reduction: "mean", "sum" or "none".
        group: a process group. The rows of all its ranks are negatives, and each rank computes the losses
            of its own rows. Batch sizes may differ between ranks. Each rank's loss is
            weighted so that the mean over the ranks, which DDP takes, is the global batch's loss.

    Returns:
        The loss, in float32 (float64 for float64 inputs). With "none" it is (2B,): the losses of the
        rows of `a`, then of those of `b`.

    Example:
        >>> import torch, tilefuse
        >>> a = torch.eye(4, requires_grad=True)
        >>> loss = tilefuse.nt_xent(a, torch.eye(4), temperature=0.5)
        >>> round(loss.item(), 3)  # log(1 + 6 * exp(-1 / 0.5))
        0.594
        >>> loss.backward()
        >>> a.grad.shape
        torch.Size([4, 4])
    """
    arguments = checks.Arguments()
    arguments.floats("a", a, "B", "D")
    arguments.optional_floats("b", b, "B", "D")
    if b is None and a.shape[0] % 2:
        raise ValueError(f"without b, a must have an even number of rows; got {a.shape[0]}")
    check_choice("reduction", reduction, checks.REDUCTIONS)
    a, b = matmul_operands(a=a, b=b)

    backend = backends.choose("nt_xent", a, form=" interleaved" * (b is None), across_ranks=group is not None)
    temperature = checks.temperature(temperature, a, kernel_asserts=backend == "triton" and group is None)
    if backend == "reference":
        return reference.nt_xent(a, b, temperature=temperature, reduction=reduction, group=group)
    if group is None:
        keep = (
            backend == "triton"
            and may_keep(a, b)
            and backends.launchers(backend, "nt_xent").keeps_scores(a, b)
        )
        return _forward(a, b, temperature, reduction, keep, backend)[0]

    # One rank's rows of the matrix are not symmetric: they are InfoNCE against all rows but the own pair.
    pairs = a.unflatten(0, (-1, 2)) if b is None else torch.stack([a, b], dim=1)
    rows, positives = pairs.flatten(0, 1), pairs.flip(1).flatten(0, 1)
    all_rows, start = gather_rows(rows, group)
    losses = against_negatives(rows, positives, all_rows, temperature, backend, skip=(start, 2))
    if b is not None:
        losses = torch.cat([losses[0::2], losses[1::2]])
    return ddp_reduce(losses, reduction, group)


class _NTXent(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor | None, temperature: Tensor, reduction: str, keep: bool, backend: str
    ) -> Any:
        loss, statistics, unit_rows, scores = _forward.run(a, b, temperature, reduction, keep, backend)
        ctx.save_for_backward(a, b, temperature, statistics, unit_rows, scores)
        ctx.options, ctx.backend = (reduction, keep), backend
        ctx.mark_non_differentiable(*[x for x in (statistics, unit_rows, scores) if x is not None])
        ctx.set_materialize_grads(False)
        return loss, statistics, unit_rows, scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Any:
        if grad is None:
            return (None,) * 6
        needs = ctx.needs_input_grad[:3]  # a, b, temperature
        return *_backward(grad, *ctx.saved_tensors, *ctx.options, needs, ctx.backend), None, None, None


def _fake(a: Tensor, b: Tensor | None, temperature: Tensor, reduction: str, keep: bool, backend: str) -> Any:
    rows = a.shape[0] if b is None else 2 * a.shape[0]
    # The loss, three softmax statistics per row (each back end defines them), the unit rows, the scores.
    return (
        empty_float32(a, rows) if reduction == "none" else empty_float32(a),
        empty_float32(a, 3, rows),
        empty_unit_rows(a, backend, rows),
        empty_float32(a, rows, rows) if keep else None,
    )


_forward = Kernel(
    "nt_xent(Tensor a, Tensor? b, Tensor temperature, str reduction, bool keep, str backend)"
    " -> (Tensor, Tensor, Tensor?, Tensor?)",
    "nt_xent.forward",
    _fake,
    _NTXent.apply,
)
_backward = Kernel(
    "nt_xent_backward(Tensor grad, Tensor a, Tensor? b, Tensor temperature, Tensor statistics, Tensor? units,"
    " Tensor? scores, str reduction, bool keep, bool[] needs, str backend) -> (Tensor?, Tensor?, Tensor?)",
    "nt_xent.backward",
    lambda grad, *arguments: empty_gradients(arguments[:3], needs=arguments[-2]),
)
