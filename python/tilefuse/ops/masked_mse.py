from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel, empty_gradients
from tilefuse.utils import private_apis
from tilefuse.utils.checks import check_integer


def masked_mse(
    prediction: Tensor, images: Tensor, mask: Tensor, *, patch_size: int, norm_pix: bool = False
) -> Tensor:
    """MAE's reconstruction loss: the mean squared error over the hidden patches.

    This is `F.mse_loss(prediction[mask], patchify(images)[mask])`, but reads only the hidden patches and
    makes no patchified copy. Both `prediction` and `images` get gradients, and they may differ in dtype.

    On the CPU, the gradient of a float32 `prediction` is written in the forward pass, so that the inputs
    are read once, and is held until the backward pass. So evaluate under `torch.no_grad()`.

    Paper: He et al., 2022, "Masked Autoencoders Are Scalable Vision Learners".

    Args:
        prediction: (B, L, P*P*C): patches in row-major order, each in (row, column, channel) order.
        images: (B, C, H, W), with H and W multiples of P.
        mask: (B, L), bool or 0 and 1 of any dtype, true where a patch is hidden.
        patch_size: P.
        norm_pix: standardise each target patch as `(x - mean) / sqrt(unbiased variance + 1e-6)`.

    Returns:
        The loss, in float32 (float64 for float64 inputs). If nothing is hidden, it and its gradients
        are 0.

    Example:
        >>> import torch, tilefuse
        >>> images, prediction = torch.ones(2, 3, 8, 8), torch.full((2, 4, 48), 3.0)
        >>> _, mask = tilefuse.random_masking(2, (2, 2), ratio=0.5)
        >>> tilefuse.masked_mse(prediction, images, mask, patch_size=4)
        tensor(4.)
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
    if backend == "native" and _can_use_one_pass(prediction, images, mask):
        return _MaskedMseInOnePass.apply(prediction, images, mask, patch_size, norm_pix)
    return _forward(prediction, images, mask, patch_size, norm_pix, backend)[0]


class _MaskedMse(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        prediction: Tensor,
        images: Tensor,
        mask: Tensor,
        patch_size: int,
        norm_pix: bool,
        backend: str,
    ) -> Any:
        loss, hidden_count = _forward.run(prediction, images, mask, patch_size, norm_pix, backend)
        ctx.save_for_backward(prediction, images, mask, hidden_count)
        ctx.options, ctx.backend = (patch_size, norm_pix), backend
        ctx.mark_non_differentiable(hidden_count)
        ctx.set_materialize_grads(False)
        return loss, hidden_count

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Any:
        if grad is None:
            return (None,) * 6
        needs = ctx.needs_input_grad[:2]  # prediction, images
        grads = _backward(grad, *ctx.saved_tensors, *ctx.options, needs, ctx.backend)
        return *grads, None, None, None, None


def _can_use_one_pass(prediction: Tensor, images: Tensor, mask: Tensor) -> bool:
    return (
        torch.is_grad_enabled()
        and prediction.requires_grad
        and not images.requires_grad
        # Half precision would round the gradient before it is scaled, and float16 would underflow.
        and prediction.dtype == torch.float32
        and _can_launch_directly(prediction, images, mask)
        # Checkpointing and offloading use these hooks to save memory, which a held gradient would defeat.
        and not private_apis.saved_tensors_hooks(True)
    )


def _can_launch_directly(*tensors: Tensor) -> bool:
    return backends.can_skip_dispatcher() and backends.launchers("native", "runtime").all_plain(
        tensors, False
    )


class _MaskedMseInOnePass(torch.autograd.Function):
    """On the CPU, writes the gradient in the forward pass, while each patch is in the cache.

    The first backward pass scales it in place and returns it. A later one, or one that is traced or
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
        if gradient is not None and not torch.is_grad_enabled() and _can_launch_directly(grad):
            gradient = backends.launchers("native", "masked_mse").scale_gradient(grad, mask, gradient)
        else:
            del gradient  # so that its memory can be reused
            saved = prediction, images, mask, hidden_count
            gradient, _ = _backward(grad, *saved, *ctx.options, (True, False), "native")
        return gradient, None, None, None, None


def _fake(prediction: Tensor, *_: Any) -> Any:
    # The loss, and the number of hidden patches.
    return prediction.new_empty((), dtype=torch.float32), prediction.new_empty((), dtype=torch.float32)


_forward = Kernel(
    "masked_mse(Tensor prediction, Tensor images, Tensor mask, SymInt patch_size, bool norm_pix, str backend)"
    " -> (Tensor, Tensor)",
    "masked_mse.forward",
    _fake,
    _MaskedMse.apply,
)
_backward = Kernel(
    "masked_mse_backward(Tensor grad, Tensor prediction, Tensor images, Tensor mask, Tensor hidden_count,"
    " SymInt patch_size, bool norm_pix, bool[] needs, str backend) -> (Tensor?, Tensor?)",
    "masked_mse.backward",
    lambda grad, *arguments: empty_gradients(arguments[:2], needs=arguments[-2]),
)
