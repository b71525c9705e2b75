from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.info_nce import empty_unit_rows
from tilefuse.ops.library import Kernel, empty_gradients
from tilefuse.reference.supcon import reduce_anchors
from tilefuse.utils.checks import check_choice
from tilefuse.utils.distributed import gather_labelled
from tilefuse.utils.dtypes import cast, empty_float32, matmul_operands


def supcon(
    features: Tensor,
    labels: Tensor,
    *,
    temperature: float | Tensor = 0.1,
    reduction: str = "mean",
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """The supervised contrastive loss, without storing the matrix of logits or a mask of labels.

    Each row is an anchor, with a softmax of its cosines / temperature over all the other rows. Its positives
    are the other rows of its label, and its loss is the mean of their negative log-probabilities. An anchor
    with no positive has a loss of 0, and is left out of the mean. It is still a negative of the others.

    Paper: Khosla et al., 2020, "Supervised Contrastive Learning", equation 2.

    Args:
        features: (N, D). For several views of a batch, concatenate them and repeat the labels.
        labels: (N,), integers of any value. None has a special meaning.
        temperature: a number from 1e-30 to 1e30, or a positive, finite tensor of one element,
            which gets a gradient.
        reduction: "mean", "sum" or "none". If no anchor has a positive, the mean is 0.
        group: a process group. The rows of all its ranks are positives and negatives.
            Each rank computes the losses of its own rows. Batch sizes may differ between ranks. Each
            rank's loss is weighted so that the mean over the ranks, which DDP takes, is the global batch's.

    Returns:
        The loss, in float32 (float64 for float64 inputs). With "none" it is (N,).

    Example:
        >>> import torch, tilefuse
        >>> tilefuse.supcon(torch.eye(3), torch.tensor([7, 7, 2]), reduction="none")  # log(2), twice
        tensor([0.6931, 0.6931, 0.0000])
    """
    arguments = checks.Arguments()
    arguments.floats("features", features, "N", "D")
    arguments.tensor("labels", labels, "N")
    if labels.is_floating_point() or labels.is_complex():
        raise TypeError(f"labels must be integers; got {labels.dtype}")
    check_choice("reduction", reduction, checks.REDUCTIONS)
    (features,), labels = matmul_operands(features=features), cast(labels, torch.int64)
    temperature = checks.temperature(temperature, features)

    backend = backends.choose("supcon", features, across_ranks=group is not None)
    if backend == "reference":
        return reference.supcon(features, labels, temperature=temperature, reduction=reduction, group=group)
    rows, labels, start = gather_labelled(features, labels, group)
    losses, statistics, _ = _forward(rows, labels, temperature, start, features.shape[0], backend)
    return reduce_anchors(losses, statistics[2], reduction, group)


class _SupCon(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, labels: Tensor, temperature: Tensor, start: int, count: int, backend: str
    ) -> Any:
        losses, statistics, unit_rows = _forward.run(features, labels, temperature, start, count, backend)
        ctx.save_for_backward(features, labels, temperature, statistics, unit_rows)
        ctx.start, ctx.backend = start, backend
        ctx.mark_non_differentiable(*[x for x in (statistics, unit_rows) if x is not None])
        ctx.set_materialize_grads(False)
        return losses, statistics, unit_rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Any:
        if grad is None:
            return (None,) * 6
        needs = ctx.needs_input_grad[0], ctx.needs_input_grad[2]
        grad_features, grad_temperature = _backward(grad, *ctx.saved_tensors, ctx.start, needs, ctx.backend)
        return grad_features, None, grad_temperature, None, None, None


def _fake(features: Tensor, labels: Tensor, temperature: Tensor, start: int, count: int, backend: str) -> Any:
    # Saved per anchor: the max score, then 1 / sumexp, 1 and 1 / its positives, or zeros if it has none.
    statistics = empty_float32(features, 4, count)
    return empty_float32(features, count), statistics, empty_unit_rows(features, backend, features.shape[0])


# The anchors are `count` rows of `features` from `start` on.
_forward = Kernel(
    "supcon(Tensor features, Tensor labels, Tensor temperature, SymInt start, SymInt count, str backend)"
    " -> (Tensor, Tensor, Tensor?)",
    "supcon.forward",
    _fake,
    _SupCon.apply,
)
_backward = Kernel(
    "supcon_backward(Tensor grad, Tensor features, Tensor labels, Tensor temperature, Tensor statistics,"
    " Tensor? units, SymInt start, bool[] needs, str backend) -> (Tensor?, Tensor?)",
    "supcon.backward",
    lambda grad, features, labels, temperature, *rest: empty_gradients((features, temperature), rest[-2]),
)
