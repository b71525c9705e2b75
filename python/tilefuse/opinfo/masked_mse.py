"""`masked_mse`: MAE's reconstruction loss."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.opinfo.core import (
    H100_BFLOAT16,
    Call,
    Case,
    CompileCase,
    OpInfo,
    RandomInputs,
    Suite,
    Target,
    empty,
    formula_peers,
    size_one_case,
)
from tilefuse.opinfo.shared.vit import BASE, CHANNELS, SWEEP_PATCH_SIZES, Vit, patchify, random_keep


def masked_mse_call(
    batch: int = 3, channels: int = 3, grid: tuple[int, int] = (2, 3), patch: int = 3, **options: Any
) -> Call:
    """A random call of `tilefuse.masked_mse`, with about 75% of the patches masked.

    Its tensors are `prediction` (B, L, P·P·C), `images` (B, C, H, W) and `mask` (B, L).

    Args:
        batch: B.
        channels: C.
        grid: the rows and columns of patches. L is their product.
        patch: P, a patch's side in pixels.
        **options: replace or add arguments of the op.

    Example:
        >>> from tilefuse.check import masked_mse_call
        >>> masked_mse_call(batch=2, grid=(2, 4), patch=2).arguments["prediction"].shape
        torch.Size([2, 8, 12])
    """
    length = math.prod(grid)
    return Call(
        "masked_mse",
        prediction=torch.randn(batch, length, patch * patch * channels),
        images=torch.rand(batch, channels, grid[0] * patch, grid[1] * patch),
        mask=random_keep(batch, length, length) >= length // 4,
        patch_size=patch,
    ).replace(**options)


# Benchmark


def eager(prediction: Tensor, images: Tensor, mask: Tensor, patch: int, num_masked: int) -> Tensor:
    (_, length, values), side = prediction.shape, images.shape[3] // patch
    masked = mask.flatten().nonzero_static(size=num_masked).squeeze(1)  # nonzero would sync with the GPU
    patches = patchify(images, patch).movedim(3, -1)[masked // length, masked // side % side, masked % side]
    # layer_norm standardises in one kernel. eps and the weight correct its biased variance.
    bessel = (values - 1) / values
    weight = patches.new_full((values,), bessel**0.5)
    target = F.layer_norm(patches.flatten(1), (values,), weight, eps=1e-6 * bessel)
    return F.mse_loss(prediction.flatten(0, 1).index_select(0, masked), target)


def to_compile(prediction: Tensor, images: Tensor, mask: Tensor, patch: int) -> Tensor:
    # Standardised in the images' own layout, whose rows the compiler vectorises, and only then permuted.
    patches, patch_dims = patchify(images, patch).float(), (3, 4, 5)
    centred = patches - patches.mean(patch_dims, keepdim=True)
    variance = centred.square().sum(patch_dims, keepdim=True) / (prediction.shape[2] - 1)
    target = (centred * (variance + 1e-6).rsqrt()).movedim(3, -1)
    errors = (prediction.view(target.shape) - target).square().mean(patch_dims).flatten(1)
    return (errors * mask).sum() / mask.sum()


def case(suite: Suite, batch: int, target: Target | None = None, vit: Vit = BASE) -> Case:
    def arguments(inputs: RandomInputs) -> tuple[Tensor, ...]:
        prediction = inputs.normal(batch, vit.length, vit.patch_values, grad=True)
        return (
            prediction,
            inputs.normal(batch, CHANNELS, vit.pixels, vit.pixels),
            inputs.masking(batch, vit.side)[1],
        )

    num_masked = batch * (vit.length - vit.kept)
    return Case(
        "masked_mse",
        f"B={batch} {CHANNELS}×{vit.pixels}×{vit.pixels} norm_pix",
        suite,
        arguments,
        partial(tilefuse.masked_mse, patch_size=vit.patch, norm_pix=True),
        formula_peers(
            partial(eager, patch=vit.patch, num_masked=num_masked), partial(to_compile, patch=vit.patch)
        ),
        # Each pass reads the masked patches of both inputs, and the second writes the whole gradient.
        traffic=batch * (4 * (vit.length - vit.kept) + vit.length) * vit.patch_values,
        target=target,
    )


# Triton kernels


def launch(
    dtype: torch.dtype,
    patch: int = 16,
    norm_pix: bool = True,
    images_grad: bool = False,
    batch: int = 2048,
    channels: int = 3,
    pixels: int = 224,
) -> None:
    from tilefuse.kernels import masked_mse

    length = (pixels // patch) ** 2
    prediction = empty(batch, length, channels * patch**2, dtype=dtype)
    images = empty(batch, channels, pixels, pixels, dtype=dtype)
    inputs = prediction, images, empty(batch, length, dtype=torch.bool)
    loss, num_masked = masked_mse.forward(*inputs, patch, norm_pix)
    masked_mse.backward(loss, *inputs, num_masked, patch, norm_pix, [True, images_grad])


def launch_one_patch(dtype: torch.dtype) -> None:
    launch(dtype, patch=1, norm_pix=False, images_grad=True, batch=1, channels=1, pixels=1)
    launch(dtype, patch=2, images_grad=True, batch=1, channels=1, pixels=2)


INFO = OpInfo(
    name="masked_mse",
    samples={"masked_mse": partial(masked_mse_call, norm_pix=True)},
    benchmarks=[
        case("quick", 16),
        case("cpu", 128),
        case("cuda", 2048, Target(ceiling_share=0.8)),
    ],
    sweep={"masked_mse": lambda batch, width: case("cpu", batch, vit=Vit(5, SWEEP_PATCH_SIZES[width]))},
    growth=lambda n: case("cpu", 128 * n),
    compile_cases=[
        CompileCase("benchmark", launch),
        CompileCase("small_patches", partial(launch, patch=4, norm_pix=False), *H100_BFLOAT16),
        # The launch with the most shared memory, on the GPU with the least.
        CompileCase(
            "most_shared_memory",
            partial(launch, patch=32, channels=4, images_grad=True),
            (torch.float32,),
            ("sm_89",),
            may_spill=True,
        ),
        CompileCase(
            "large_patches", partial(launch, patch=56, images_grad=True), *H100_BFLOAT16, frontend_only=True
        ),
        size_one_case(launch_one_patch),
    ],
)
