from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel, empty_gradients
from tilefuse.utils.checks import check_choice
from tilefuse.utils.distributed import ddp_mean, gather_rows
from tilefuse.utils.dtypes import empty_float32, matmul_operands


def siglip_loss(
    a: Tensor,
    b: Tensor,
    *,
    scale: float | Tensor,
    bias: float | Tensor = 0.0,
    reduction: str = "mean",
    normalize: bool = True,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """SigLIP's pairwise sigmoid loss, without storing the matrix of logits.

    With `logits = scale * a @ b.T + bias`, a row's loss is `-F.logsigmoid(signs * logits).sum(1)`, where
    `signs` is 1 on the diagonal and -1 elsewhere. All tensors get gradients.

    The forward pass computes the gradients' products too, and holds them in float32 until the backward pass.
    So evaluate under `torch.no_grad()`. With reduction "none" the backward pass computes the logits again.

    Paper: Zhai et al., 2023, "Sigmoid Loss for Language Image Pre-Training".

    Args:
        a: (B, D).
        b: (B, D), in the dtype of `a`. Row i is the positive of row i of `a`.
        scale: a number, or a tensor of one element. It is the multiplier itself, not its logarithm.
        bias: a number, or a tensor of one element.
        reduction: "mean", "sum" or "none", over the rows of `a`.
        normalize: L2-normalise all rows first, as `F.normalize` does.
        group: a process group. The rows of `b` on all its ranks are candidates.
            Each rank computes the losses of its own rows. Batch sizes may differ between ranks. Each
            rank's loss is weighted so that the mean over the ranks, which DDP takes, is the global batch's.

    Returns:
        The loss, in float32 (float64 for float64 inputs). With "none" it is (B,).

    Example:
        >>> import torch, tilefuse
        >>> rows = torch.eye(2)
        >>> round(tilefuse.siglip_loss(rows, rows, scale=2.0, bias=-1.0).item(), 3)  # 2 log(1 + 1 / e)
        0.627
    """
    arguments = checks.Arguments()
    arguments.floats("a", a, "B", "D")
    arguments.floats("b", b, "B", "D")
    check_choice("reduction", reduction, checks.REDUCTIONS)
    a, b = matmul_operands(a=a, b=b)
    scale, bias = checks.number(scale, a, "scale"), checks.number(bias, a, "bias")

    backend = backends.choose("siglip_loss", a, across_ranks=group is not None)
    if backend == "reference":
        return reference.siglip_loss(
            a, b, scale=scale, bias=bias, reduction=reduction, normalize=normalize, group=group
        )
    b, start = (b, 0) if group is None else gather_rows(b, group)
    one_pass = reduction != "none" and torch.is_grad_enabled()
    with_sums = [one_pass and a.requires_grad, one_pass and b.requires_grad]
    if group is None or reduction == "none":
        return _forward(a, b, scale, bias, None, start, normalize, reduction, with_sums, backend)[0]
    total = _forward(a, b, scale, bias, None, start, normalize, "sum", with_sums, backend)[0]
    return ddp_mean(total, a.shape[0], group) if reduction == "mean" else total * group.size()


class _SigLipLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, scale: Tensor, bias: Tensor, *options: Any) -> Any:
        loss, by_row, a_sums, b_sums = _forward.run(a, b, scale, bias, *options)
        ctx.save_for_backward(a, b, scale, bias, by_row, a_sums, b_sums)
        _, ctx.start, ctx.normalize, ctx.reduction, _, ctx.backend = options
        ctx.mark_non_differentiable(*[x for x in (by_row, a_sums, b_sums) if x is not None])
        ctx.set_materialize_grads(False)
        return loss, by_row, a_sums, b_sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Any:
        if grad is None:
            return (None,) * 10
        a, b, scale, bias, by_row, a_sums, b_sums = ctx.saved_tensors
        needs = ctx.needs_input_grad[:4]  # a, b, scale, bias
        with_sums, weights = needs[:2], None
        if ctx.reduction == "none":  # the weights are at most 1, so that float16 can hold them
            largest = grad.abs().amax().clamp(min=1e-30)
            weights, grad = grad / largest, largest
        # An exported graph may have been traced with inputs that needed no gradient.
        if weights is not None or (with_sums[0] and a_sums is None) or (with_sums[1] and b_sums is None):
            options = ctx.start, ctx.normalize, "none", with_sums, ctx.backend
            _, by_row, a_sums, b_sums = _recompute(a, b, scale, bias, weights, *options)
        mean = ctx.reduction == "mean"
        grads = _backward(grad, a, b, scale, by_row, a_sums, b_sums, ctx.normalize, mean, needs, ctx.backend)
        return *grads, *(None,) * 6


def _fake(a: Tensor, b: Tensor, *arguments: Any) -> Any:
    *_, reduction, with_sums, _backend = arguments
    # With G = weights[:, None] * d(loss)/d(logits), the outputs are: the loss; each row's loss, its sum of
    # G * scores and its sum of G; G @ b; G.T @ a.
    return (
        empty_float32(a, a.shape[0]) if reduction == "none" else empty_float32(a),
        empty_float32(a, 3, a.shape[0]),
        empty_float32(a, *a.shape) if with_sums[0] else None,
        empty_float32(a, *b.shape) if with_sums[1] else None,
    )


_SIGNATURE = (
    "(Tensor a, Tensor b, Tensor logit_scale, Tensor logit_bias, Tensor? weights, SymInt start,"
    " bool normalize, str reduction, bool[] with_sums, str backend) -> (Tensor, Tensor, Tensor?, Tensor?)"
)
_forward = Kernel(f"siglip_loss{_SIGNATURE}", "siglip_loss.forward", _fake, _SigLipLoss.apply)
_recompute = Kernel(f"siglip_loss_backward_sums{_SIGNATURE}", "siglip_loss.forward", _fake)
_backward = Kernel(
    "siglip_loss_backward(Tensor grad, Tensor a, Tensor b, Tensor logit_scale, Tensor by_row, Tensor? a_sums,"
    " Tensor? b_sums, bool normalize, bool mean, bool[] needs, str backend)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    "siglip_loss.backward",
    lambda grad, a, b, *arguments: empty_gradients((a, b, grad, grad), needs=arguments[-2]),
)
