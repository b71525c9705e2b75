"""`tilefuse.nn.ClipLoss` on normalised features. Both features and the scale get gradients.

It runs the symmetric `info_nce`, so its sample is "info_nce-symmetric".
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tilefuse.backends.tuning.designs import forced_design
from tilefuse.nn import ClipLoss
from tilefuse.opinfo.core import (
    H100_BFLOAT16,
    H100_FLOAT32,
    Case,
    CompileCase,
    Function,
    OpInfo,
    Peer,
    RandomInputs,
    Suite,
    Target,
    eager_peer,
    empty,
    formula_peers,
    size_one_case,
)
from tilefuse.opinfo.shared.flops import SOFTMAX_FLOPS

# Benchmark

SCALE = 1 / 0.07  # CLIP's initial logit scale


def eager(images: Tensor, texts: Tensor, scale: Tensor) -> Tensor:
    # One matrix serves both directions. A softmax down its columns avoids a transposed copy.
    logits = (scale * images) @ texts.T
    labels = torch.arange(len(logits), device=logits.device)
    per_image = F.cross_entropy(logits, labels)
    per_text = F.cross_entropy(logits[None], labels[None])
    return (per_image + per_text) / 2


def to_compile(images: Tensor, texts: Tensor, scale: Tensor) -> Tensor:
    images = scale * images
    logits = (images @ texts.T).float()
    return (logits.logsumexp(1) + logits.logsumexp(0)).mean() / 2 - _mean_positive(images, texts)


def unshifted(images: Tensor, texts: Tensor, scale: Tensor) -> Tensor:
    """Skips subtracting the max, so one `exp` serves both directions. It overflows on logits above 88."""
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
    def arguments(inputs: RandomInputs) -> tuple[Tensor, ...]:
        features = (F.normalize(inputs.normal(batch, width)).requires_grad_() for _ in range(2))
        return *features, torch.full((), SCALE, dtype=torch.float32, device=inputs.device, requires_grad=True)

    return Case(
        "clip_loss",
        f"B={batch} D={width}",
        suite,
        arguments,
        ClipLoss(),
        [
            *formula_peers(eager, to_compile),
            eager_peer("unshifted exp", unshifted),
            Peer("open_clip", open_clip),
        ],
        flops=6 * batch**2 * width,  # the logits once, and two gradients
        target=target,
    )


# Triton kernels


def launch(dtype: torch.dtype, batch: int = 32768, width: int = 768, design: str = "slabs") -> None:
    """As ClipLoss calls the kernels, with a learnable scale."""
    from tilefuse.kernels import symmetric_info_nce

    query, options = empty(batch, width, dtype=dtype), (True, False, "mean", design.startswith("kept"))
    with forced_design(design):
        loss, statistics, units, scores = symmetric_info_nce.forward(query, query, empty(), *options)
        symmetric_info_nce.backward(
            loss, query, query, empty(), statistics, units, scores, *options, [True] * 3
        )


launch_small = partial(launch, batch=1024, design="kept_registers")
launch_narrow = partial(launch, width=128)
SLAB_KERNELS, BACKWARD = ("_tile_kernel", "_derivative_kernel"), ("_backward_kernel",)
ADA_AND_HOPPER = "sm_89", "sm_90"


INFO = OpInfo(
    name="clip_loss",
    benchmarks=[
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
    ],
    sweep={"clip_loss": lambda batch, width: case("cpu", batch, width=width)},
    growth=lambda n: case("cpu", 1024 * n),
    compile_cases=[
        CompileCase("benchmark", launch, kernels=SLAB_KERNELS),
        CompileCase("rows", launch, *H100_BFLOAT16),
        CompileCase("tf32", launch, (torch.float32,), ADA_AND_HOPPER, tf32=True, kernels=SLAB_KERNELS),
        CompileCase("small", launch_small, (torch.bfloat16,), ADA_AND_HOPPER),
        CompileCase("small_tf32", launch_small, *H100_FLOAT32, tf32=True, kernels=BACKWARD),
        CompileCase(
            "hybrid",
            partial(launch_narrow, design="hybrid"),
            (torch.bfloat16,),
            ADA_AND_HOPPER,
            kernels=BACKWARD,
        ),
        CompileCase(
            "registers", partial(launch_narrow, design="registers"), *H100_BFLOAT16, kernels=BACKWARD
        ),
        size_one_case(partial(launch, batch=1, width=1)),
        size_one_case(partial(launch_small, batch=1, width=1), "size_one_kept"),
    ],
    kernel_flops=SOFTMAX_FLOPS,
)
