from collections.abc import Sequence

from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native.runtime import empty, gradient, scalar


def forward(
    prediction: Tensor,
    images: Tensor,
    mask: Tensor,
    patch_size: int,
    norm_pix: bool,
    grad_prediction: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    hidden_count = int(mask.count_nonzero())
    loss = _C.masked_mse_forward(
        prediction, images, mask, patch_size, norm_pix, hidden_count, grad_prediction
    )
    return scalar(loss), scalar(hidden_count)


def forward_with_gradient(
    prediction: Tensor, images: Tensor, mask: Tensor, patch_size: int, norm_pix: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """`forward`, and the gradient of the loss with respect to a float32 `prediction`."""
    grad_prediction = empty(prediction.shape)
    return *forward(prediction, images, mask, patch_size, norm_pix, grad_prediction), grad_prediction


def scale_gradient(grad: Tensor, mask: Tensor, grad_prediction: Tensor) -> Tensor:
    """Multiplies that gradient by `grad` in place, which gives what `backward` would."""
    if (factor := grad.item()) != 1:
        _C.masked_mse_scale(factor, mask, grad_prediction)
    return grad_prediction


def backward(
    grad: Tensor,
    prediction: Tensor,
    images: Tensor,
    mask: Tensor,
    hidden_count: Tensor,
    patch_size: int,
    norm_pix: bool,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    grads = tuple(map(gradient, (prediction, images), needs))
    inputs = prediction, images, mask
    _C.masked_mse_backward(grad.item(), *inputs, patch_size, norm_pix, int(hidden_count.item()), *grads)
    return grads
