from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel, empty_gradients, with_backward
from tilefuse.utils.checks import check_integer


def masked_mse(
    prediction: Tensor, images: Tensor, mask: Tensor, *, patch_size: int, norm_pix: bool = False
) -> Tensor:
    """`F.mse_loss(prediction[mask], patchify(images)[mask])`, reading the hidden patches only.

    On the CPU, the gradient of a float32 `prediction` is written in the same pass and held until the backward
    pass. So use `torch.no_grad()` where none will follow.

    Args:
        prediction: (B, L, P*P*C): patches in row-major order, each in (row, column, channel) order.
        images: (B, C, H, W), with H and W multiples of P.
        mask: (B, L), bool or 0 and 1 of any dtype, true where a patch is hidden.
        patch_size: P.
        norm_pix: standardise each target patch by its mean and its unbiased variance + 1e-6.

    Returns:
        The loss, in float32 (float64 for float64 inputs). It is 0 if nothing is hidden.
    """
    check_integer("patch_size", patch_size, least=1)
    arguments = checks.Arguments()
    arguments.floats("images", images, "B", "C", "H", "W")
    arguments.sizes["L"] = checks.patch_count(images, patch_size, "patch_size")
    arguments.sizes["P*P*C"] = patch_size * patch_size * images.shape[1]
    arguments.floats("prediction", prediction, "B", "L", "P*P*C")
    arguments.tensor("mask", mask, "B", "L")
    if norm_pix and prediction.shape[2] == 1:
        raise ValueError("norm_pix needs patches of more than one number: one alone has no variance")
    checks.zeros_and_ones("mask", mask)
    mask = mask.bool()

    backend = backends.choose("masked_mse", prediction, images)
    if backend == "reference":
        return reference.masked_mse(prediction, images, mask, patch_size=patch_size, norm_pix=norm_pix)
    if backend == "native" and _suits_one_pass(prediction, images, mask):
        return _MaskedMseInOnePass.apply(prediction, images, mask, patch_size, norm_pix)
    return _forward(prediction, images, mask, patch_size, norm_pix, backend)[0]


def _suits_one_pass(prediction: Tensor, images: Tensor, mask: Tensor) -> bool:
    return (
        torch.is_grad_enabled()
        and prediction.requires_grad
        and not images.requires_grad
        # Half precision would round the gradient before it is scaled, and float16 would underflow.
        and prediction.dtype == torch.float32
        and _can_skip_dispatcher(prediction, images, mask)
        # Checkpointing and offloading use these hooks to hold less between the passes.
        and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    )


def _can_skip_dispatcher(*tensors: Tensor) -> bool:
    return backends.unobserved() and backends.launchers("native", "runtime").all_plain(tensors, False)


class _MaskedMseInOnePass(torch.autograd.Function):
    """On the CPU, writes the gradient in the forward pass, while each patch is in the cache.

    The first backward pass scales it in place and gives it away. A later one, or one that is traced or
    differentiated, runs the backward operator, which gives the same bits.
    """

    @staticmethod
    def forward(
        ctx: Any, prediction: Tensor, images: Tensor, mask: Tensor, patch_size: int, norm_pix: bool
    ) -> Tensor:
        launcher = backends.launchers("native", "masked_mse").forward_with_gradient
        loss, hidden_count, ctx.gradient = launcher(prediction, images, mask, patch_size, norm_pix)
        ctx.save_for_backward(prediction, images, mask, hidden_count)
        ctx.options = patch_size, norm_pix
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        prediction, images, mask, hidden_count = ctx.saved_tensors
        gradient = None if torch.compiler.is_compiling() else vars(ctx).pop("gradient", None)
        if gradient is not None and not torch.is_grad_enabled() and _can_skip_dispatcher(grad):
            gradient = backends.launchers("native", "masked_mse").scale_gradient(grad, mask, gradient)
        else:
            del gradient  # so that its memory can be reused
            saved = prediction, images, mask, hidden_count
            gradient, _ = _backward(grad, *saved, *ctx.options, (True, False), "native")
        return gradient, None, None, None, None


def _fake(prediction: Tensor, *_: Any) -> Any:
    # The loss, and the number of hidden patches.
    return prediction.new_empty((), dtype=torch.float32), prediction.new_empty((), dtype=torch.float32)


_backward = Kernel(
    "masked_mse_backward(Tensor grad, Tensor prediction, Tensor images, Tensor mask, Tensor hidden_count,"
    " SymInt patch_size, bool norm_pix, bool[] needs, str backend) -> (Tensor?, Tensor?)",
    "masked_mse.backward",
    lambda grad, *arguments: empty_gradients(arguments[:2], needs=arguments[-2]),
)
_forward = with_backward(
    "masked_mse(Tensor prediction, Tensor images, Tensor mask, SymInt patch_size, bool norm_pix, str backend)"
    " -> (Tensor, Tensor)",
    "masked_mse.forward",
    _fake,
    _backward,
    gradients=2,
)
