"""CLIP's loss on unit rows, as `tilefuse.nn.ClipLoss`. Both features and the scale get gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilefuse.bench.case import Case, Draw, Suite, Target
from tilefuse.bench.peers import Function, Peer, plain, pytorch
from tilefuse.nn import ClipLoss

SCALE = 1 / 0.07  # where CLIP's training starts


def eager(images: Tensor, texts: Tensor, scale: Tensor) -> Tensor:
    # One matrix serves both directions. A softmax down its columns avoids a transposed copy.
    logits = (scale * images) @ texts.T
    answers = torch.arange(len(logits), device=logits.device)
    per_image = F.cross_entropy(logits, answers)
    per_text = F.cross_entropy(logits[None], answers[None])
    return (per_image + per_text) / 2


def to_compile(images: Tensor, texts: Tensor, scale: Tensor) -> Tensor:
    images = scale * images
    logits = (images @ texts.T).float()
    return (logits.logsumexp(1) + logits.logsumexp(0)).mean() / 2 - _mean_positive(images, texts)


def unshifted(images: Tensor, texts: Tensor, scale: Tensor) -> Tensor:
    """With no maximum subtracted, one `exp` serves both directions. It overflows once a logit passes 88."""
    images = scale * images
    weights = (images @ texts.T).exp_()
    log_sums = weights.sum(1).float().log() + weights.sum(0).float().log()
    return log_sums.mean() / 2 - _mean_positive(images, texts)


def _mean_positive(images: Tensor, texts: Tensor) -> Tensor:
    return (images * texts).sum(dtype=torch.float32) / len(images)


def open_clip(images: Tensor, texts: Tensor, scale: Tensor) -> Function:
    from open_clip.loss import ClipLoss  # type: ignore[import-untyped]

    return ClipLoss(cache_labels=True)


def case(suite: Suite, batch: int, target: Target | None = None, width: int = 768) -> Case:
    def arguments(draw: Draw) -> tuple[Tensor, ...]:
        features = (F.normalize(draw.normal(batch, width)).requires_grad_() for _ in range(2))
        return *features, torch.full((), SCALE, dtype=torch.float32, device=draw.device, requires_grad=True)

    return Case(
        "clip_loss",
        f"B={batch} D={width}",
        suite,
        arguments,
        ClipLoss(),
        [*pytorch(eager, to_compile), plain("unshifted exp", unshifted), Peer("open_clip", open_clip)],
        flops=6 * batch**2 * width,  # the logits once, and two gradients
        target=target,
    )


CASES = [
    case("quick", 256),
    case("cpu", 2048),
    case("cuda", 256, width=512),
    case("cuda", 1024, width=512),
    case("cuda", 1024),
    case("cuda", 4096),
    case("cuda", 8192, width=128),
    case("cuda", 8192, width=512),
    case("cuda", 16384, width=1024),
    case("cuda", 32768, Target(ratio=1.2, memory_share=0.25)),
    case("cuda", 256, width=512).in_float32(),
    case("cuda", 4096).in_float32(),
    case("cuda", 16384).in_float32(),
    case("cuda", 1024, width=512).in_tf32(),
    case("cuda", 4096).in_tf32(),
    case("cuda", 16384, width=1024).in_tf32(),
]
