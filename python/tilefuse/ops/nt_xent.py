from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.info_nce import against_negatives, saved_units
from tilefuse.ops.kept_scores import may_keep
from tilefuse.ops.library import Kernel, empty_gradients, with_backward
from tilefuse.utils.checks import check_choice
from tilefuse.utils.distributed import gather_rows, reduce_share
from tilefuse.utils.dtypes import empty_float32, matmul_operands


def nt_xent(
    a: Tensor,
    b: Tensor | None = None,
    *,
    temperature: float | Tensor = 0.5,
    reduction: str = "mean",
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """`F.cross_entropy(z @ z.T / temperature, partners)` without the diagonal, and without the matrix.

    SimCLR's loss: each of the 2B rows, L2-normalised, picks its partner among the other 2B - 1.

    Args:
        a, b: two views, (B, D) each. With `a` alone, (2B, D): rows 2k and 2k + 1 are a pair.
        temperature: a positive number, or a tensor of one element, which gets a gradient.
        reduction: "mean", "sum", or "none" for a loss a row: those of `a`, then those of `b`.
        group: ranks that share their rows as negatives. Each computes the losses of its own rows, and
            reduces them so that the mean over the ranks, which DDP takes, is the whole batch's loss.

    Returns:
        The loss, in float32 (float64 for float64 inputs).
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

    # A rank's share of the matrix is not symmetric: it is InfoNCE against everyone but the row's own pair.
    pairs = a.unflatten(0, (-1, 2)) if b is None else torch.stack([a, b], dim=1)
    rows, partners = pairs.flatten(0, 1), pairs.flip(1).flatten(0, 1)
    everyone, start = gather_rows(rows, group)
    losses = against_negatives(rows, partners, everyone, temperature, backend, skip=(start, 2))
    if b is not None:
        losses = torch.cat([losses[0::2], losses[1::2]])
    return reduce_share(losses, reduction, group)


def _fake(a: Tensor, b: Tensor | None, temperature: Tensor, reduction: str, keep: bool, backend: str) -> Any:
    rows = a.shape[0] if b is None else 2 * a.shape[0]
    # statistics: three numbers a row, whose meaning is between a back end's forward and backward kernels.
    return (
        empty_float32(a, rows) if reduction == "none" else empty_float32(a),
        empty_float32(a, 3, rows),
        saved_units(a, backend, rows),
        empty_float32(a, rows, rows) if keep else None,
    )


_backward = Kernel(
    "nt_xent_backward(Tensor grad, Tensor a, Tensor? b, Tensor temperature, Tensor statistics, Tensor? units,"
    " Tensor? scores, str reduction, bool keep, bool[] needs, str backend) -> (Tensor?, Tensor?, Tensor?)",
    "nt_xent.backward",
    lambda grad, *arguments: empty_gradients(arguments[:3], needs=arguments[-2]),
)
_forward = with_backward(
    "nt_xent(Tensor a, Tensor? b, Tensor temperature, str reduction, bool keep, str backend)"
    " -> (Tensor, Tensor, Tensor?, Tensor?)",
    "nt_xent.forward",
    _fake,
    _backward,
    gradients=3,
)
