"""The tail ratio: the input sensitivity of a model's worst samples, relative to the mean."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.utils.private_apis import BATCH_NORM

Loss = Callable[[Tensor, Tensor], Tensor]


def tail_ratio(
    model: Callable[[Tensor], Any], x: Tensor, y: Tensor | None = None, *, loss: Loss | None = None
) -> float:
    """Returns p99 / mean of the per-sample input-gradient norms. It is 1 if all norms are equal.

    The model runs in eval mode. Its training flags, buffers and `.grad` fields are left unchanged.

    Reference: Martnishn, 2026, "ChainzRule: Sample-Efficient, Robust Deep Learning Across Tabular, NLP, and
    Vision Tasks" (arXiv 2605.24340).

    Args:
        model: A module or function from (B, ...) to (B, ...). If it has several outputs, the first is used.
        x: (B, ...) floating-point inputs.
        y: Optional (B, ...) targets. With them, the norm is that of the loss's gradient. Without, it is the
            Frobenius norm of the output's Jacobian, which takes one backward pass per output element.
        loss: `loss(output, y)`, with any reduction. The default is cross-entropy on logits for integer
            targets (binary for a single logit), and squared error for float targets.

    Raises:
        ValueError: If a gradient is not finite.

    Example:
        >>> import torch
        >>> from tilefuse.chainzrule import tail_ratio
        >>> x = torch.arange(1.0, 102.0)[:, None]
        >>> round(tail_ratio(torch.nn.Linear(1, 3), x), 2)  # the same Jacobian everywhere
        1.0
        >>> round(tail_ratio(torch.square, x), 2)  # the norms are 2x, so the ratio is 200 / 102
        1.96
    """
    return tail_ratio_from_norms(gradient_norms(model, x, y, loss=loss))


def tail_ratio_from_norms(norms: Tensor) -> float:
    if non_finite := int((~norms.isfinite()).sum()):
        raise ValueError(
            f"the input gradient of {non_finite} of {len(norms)} samples is not finite: "
            "x holds NaN or infinity, or the model overflows on it"
        )
    if not norms.any():
        return 1.0
    return float(np.quantile(norms.numpy(), 0.99) / norms.mean().item())


def gradient_norms(
    model: Callable[[Tensor], Any], x: Tensor, y: Tensor | None = None, *, loss: Loss | None = None
) -> Tensor:
    """Returns the per-sample norms of `tail_ratio`: (B,), in float64 on the CPU."""
    _check_inputs(x, y, loss)
    owner = getattr(model, "__self__", model)  # for a bound method, its module
    modules = list(owner.modules()) if isinstance(owner, nn.Module) else []
    with _eval_mode(modules), torch.inference_mode(False), torch.enable_grad():
        x = x.detach().clone().requires_grad_()
        output = _first_output(model(x.clone()), len(x))  # cloned in case the first op is in-place
        if y is None:
            components = output.reshape(len(x), -1)
        else:
            labels, loss = torch.as_tensor(y, device=output.device).clone(), loss or _default_loss
            # A per-sample surrogate with the same gradient as the loss, whatever its reduction.
            (output_grad,) = torch.autograd.grad(loss(output, labels).sum(), output)
            components = (output_grad * output).reshape(len(x), -1).sum(1, keepdim=True)

        # If the samples are independent, one backward pass gives the gradients of all of them.
        groups = [slice(i, i + 1) for i in range(len(x))] if _mixes_samples(modules) else [slice(None)]
        squares = torch.zeros(len(x), dtype=torch.float64)
        for rows in groups:
            for column in range(components.shape[1]):
                (grad,) = torch.autograd.grad(components[rows, column].sum(), x, retain_graph=True)
                squares[rows] += grad.reshape(len(x), -1)[rows].cpu().double().square().sum(1)
    return squares.sqrt()


def _check_inputs(x: Tensor, y: Tensor | None, loss: Loss | None) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"x must be a floating-point tensor (for tokens, their embeddings); got {found}")
    if x.ndim == 0 or x.numel() == 0:
        raise ValueError(f"x must hold one sample or more; got shape {tuple(x.shape)}")
    if y is None and loss is not None:
        raise ValueError("loss needs the labels y")
    if y is not None and len(y) != len(x):
        raise ValueError(f"x has {len(x)} samples, but y has {len(y)}")


def _first_output(output: Any, samples: int) -> Tensor:
    if isinstance(output, dict | tuple | list):
        output = next(iter(output.values() if isinstance(output, dict) else output))
    if not isinstance(output, Tensor) or output.shape[:1] != (samples,):
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(
            f"the model must return a tensor with a row for each of {samples} samples; got {found}"
        )
    if not output.requires_grad:
        raise ValueError("the model's output has no gradient: it is detached, or made under no_grad")
    return output


def _default_loss(output: Tensor, y: Tensor) -> Tensor:
    if y.is_floating_point():
        if y.numel() != output.numel():
            raise ValueError(
                f"y {tuple(y.shape)} holds floats, so it must match the output {tuple(output.shape)}; "
                "give classes as integers"
            )
        return (output - y.reshape(output.shape)).square()
    if output.numel() == y.numel():  # one logit
        return F.binary_cross_entropy_with_logits(
            output, y.reshape(output.shape).to(output), reduction="none"
        )
    return F.cross_entropy(output, y.long(), reduction="none")


def _mixes_samples(modules: list[nn.Module]) -> bool:
    """A BatchNorm with no running statistics uses the batch's, even in evaluation mode."""
    return any(isinstance(x, BATCH_NORM) and x.running_mean is None for x in modules)


@contextlib.contextmanager
def _eval_mode(modules: list[nn.Module]) -> Iterator[None]:
    modes = [module.training for module in modules]
    # cuDNN's recurrent layers have no backward pass in evaluation mode.
    recurrent = any(isinstance(module, nn.RNNBase) for module in modules)
    try:
        for module in modules:
            module.training = False
        with torch.backends.cudnn.flags(enabled=False) if recurrent else contextlib.nullcontext():
            yield
    finally:
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
