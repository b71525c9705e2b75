"""Calls on random float32 CPU tensors. The default sizes are odd, so that they end inside a kernel's tile."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilefuse.check.call import Call


def _keep(batch: int, length: int, kept: int) -> Tensor:
    return torch.rand(batch, length).argsort(1)[:, :kept].contiguous()


def _views(batch: int, width: int) -> tuple[Tensor, Tensor]:
    """Alike enough that partners matter, and not so alike that the loss vanishes."""
    first = torch.randn(batch, width)
    return first, first / math.sqrt(width) + torch.randn(batch, width)


def nt_xent_call(batch: int = 35, width: int = 19, interleaved: bool = False, **options: Any) -> Call:
    a, b = _views(batch, width)
    views = {"a": torch.stack([a, b], dim=1).flatten(0, 1)} if interleaved else {"a": a, "b": b}
    return Call("nt_xent", **views, temperature=torch.tensor(0.2)).replace(**options)


def info_nce_call(batch: int = 35, width: int = 19, queue: int | None = None, **options: Any) -> Call:
    query, key = _views(batch, width)
    negatives = None if queue is None else torch.randn(queue, width)
    temperature = torch.tensor(0.2 if options.get("normalize", True) else math.sqrt(width))
    return Call("info_nce", query=query, key=key, negatives=negatives, temperature=temperature).replace(
        **options
    )


def affinity_readout_call(
    batch: int = 2,
    references: int = 67,
    targets: int = 21,
    width: int = 19,
    channels: int = 3,
    **options: Any,
) -> Call:
    return Call(
        "affinity_readout",
        reference=torch.randn(batch, references, width),
        target=torch.randn(batch, targets, width),
        values=torch.randn(batch, references, channels),
        temperature=torch.tensor(math.sqrt(width) / 2),
    ).replace(**options)


def gather_tokens_call(
    batch: int = 3, length: int = 11, kept: int = 5, width: int = 19, **options: Any
) -> Call:
    tokens, position = torch.randn(batch, length, width), torch.randn(length, width)
    return Call("gather_tokens", tokens=tokens, keep=_keep(batch, length, kept), position=position).replace(
        **options
    )


def scatter_tokens_call(
    batch: int = 3, length: int = 11, kept: int = 5, width: int = 19, **options: Any
) -> Call:
    return Call(
        "scatter_tokens",
        visible=torch.randn(batch, kept, width),
        keep=_keep(batch, length, kept),
        mask_token=torch.randn(width),
        length=length,
        position=torch.randn(length, width),
    ).replace(**options)


def embed_visible_call(
    batch: int = 3,
    channels: int = 3,
    grid: tuple[int, int] = (2, 3),
    patch: int = 3,
    kept: int = 4,
    width: int = 19,
    **options: Any,
) -> Call:
    return Call(
        "embed_visible",
        images=torch.randn(batch, channels, grid[0] * patch, grid[1] * patch),
        weight=torch.randn(width, channels, patch, patch) / patch,
        bias=torch.randn(width),
        keep=_keep(batch, math.prod(grid), kept),
        position=torch.randn(math.prod(grid), width),
    ).replace(**options)


def masked_mse_call(
    batch: int = 3, channels: int = 3, grid: tuple[int, int] = (2, 3), patch: int = 3, **options: Any
) -> Call:
    length = math.prod(grid)
    return Call(
        "masked_mse",
        prediction=torch.randn(batch, length, patch * patch * channels),
        images=torch.rand(batch, channels, grid[0] * patch, grid[1] * patch),
        mask=_keep(batch, length, length) >= length // 4,
        patch_size=patch,
    ).replace(**options)


def poly_call(batch: int = 35, width: int = 19) -> Call:
    return Call("poly", z=torch.randn(batch, width), coefficients=torch.randn(width, 4))


def dual_stream_call(batch: int = 5, widths: Sequence[int] = (7, 19, 11), **options: Any) -> Call:
    """`widths` starts with the input's. The cubics are near the identity, so that float16 holds the norms."""
    layers = list(itertools.pairwise(widths))
    identity, spread = torch.tensor([0.0, 1.0, 0.0, 0.0]), torch.tensor([0.2, 0.2, 0.1, 0.03])
    return Call(
        "dual_stream",
        x=torch.randn(batch, widths[0]),
        weights=[0.7 * torch.randn(width, inputs) / math.sqrt(inputs) for inputs, width in layers],
        biases=[0.2 * torch.randn(width) for _, width in layers],
        coefficients=[identity + spread * torch.randn(width, 4) for _, width in layers],
    ).replace(**options)


def _cosines(*shape: int) -> Tensor:
    """Logits of the size that unit features and unit prototypes give."""
    return torch.empty(shape).normal_(std=0.2)


def _teaching(prototypes: int) -> dict[str, Tensor]:
    return {
        "center": _cosines(prototypes) / 2,
        "student_temperature": torch.tensor(0.1),
        "teacher_temperature": torch.tensor(0.07),
    }


def _heads(prototypes: int, width: int, teacher_width: int) -> dict[str, Tensor]:
    return {
        "student_weight": _cosines(prototypes, width) / math.sqrt(width or 1),
        "teacher_weight": _cosines(prototypes, teacher_width) / math.sqrt(teacher_width or 1),
    }


def dino_loss_call(
    batch: int = 5, prototypes: int = 67, views: int = 3, teacher_views: int = 2, **options: Any
) -> Call:
    student, teacher = _cosines(views, batch, prototypes), _cosines(teacher_views, batch, prototypes)
    return Call("dino_loss", student=student, teacher=teacher, **_teaching(prototypes)).replace(**options)


def dino_head_loss_call(
    batch: int = 5,
    prototypes: int = 67,
    views: int = 3,
    teacher_views: int = 2,
    width: int = 19,
    teacher_width: int = 11,
    **options: Any,
) -> Call:
    return Call(
        "dino_head_loss",
        student=torch.randn(views, batch, width),
        teacher=torch.randn(teacher_views, batch, teacher_width),
        **_heads(prototypes, width, teacher_width),
        **_teaching(prototypes),
    ).replace(**options)


def _marking(patches: int) -> Tensor:
    """A mask of three images that marks so many patches in all."""
    return (torch.randperm(3 * (patches + 2)) < patches).view(3, -1)


def ibot_loss_call(batch: int = 11, prototypes: int = 67, **options: Any) -> Call:
    """`batch` counts the masked patches."""
    logits = {"student": _cosines(batch, prototypes), "teacher": _cosines(batch, prototypes)}
    return Call("ibot_loss", **logits, **_teaching(prototypes), mask=_marking(batch)).replace(**options)


def ibot_head_loss_call(
    batch: int = 11, prototypes: int = 67, width: int = 19, teacher_width: int = 11, **options: Any
) -> Call:
    """`batch` counts the masked patches."""
    return Call(
        "ibot_head_loss",
        student=torch.randn(batch, width),
        teacher=torch.randn(batch, teacher_width),
        **_heads(prototypes, width, teacher_width),
        **_teaching(prototypes),
        mask=_marking(batch),
    ).replace(**options)


def koleo_call(batch: int = 35, width: int = 19, **options: Any) -> Call:
    return Call("koleo", x=torch.randn(batch, width)).replace(**options)


def sinkhorn_call(batch: int = 21, prototypes: int = 67, op: str = "sinkhorn", **options: Any) -> Call:
    """`op` may be "sinkhorn_center" too."""
    return Call(op, logits=_cosines(batch, prototypes), temperature=torch.tensor(0.1)).replace(**options)


def ema_update_call(batch: int = 35, shapes: Sequence[Sequence[int]] | None = None, **options: Any) -> Call:
    """By default a layer's weight and bias. The momentum is one that bfloat16 averages can follow."""
    shapes = [(batch, 19), (batch,)] if shapes is None else shapes
    averages, parameters = ([torch.randn(shape) for shape in shapes] for _ in range(2))
    return Call("ema_update_", averages=averages, parameters=parameters, momentum=0.9).replace(**options)


def knn_call(batch: int = 21, rows: int = 131, width: int = 19, k: int = 5) -> Call:
    return Call("knn", queries=torch.randn(batch, width), bank=torch.randn(rows, width), k=k)


def propagate_labels_call(
    batch: int = 9, columns: int = 11, frames: int = 2, width: int = 19, channels: int = 3, **options: Any
) -> Call:
    """`batch` counts a frame's rows. The last match weighs little, as rounding may change which it is."""
    return Call(
        "propagate_labels",
        reference=torch.randn(frames, batch, columns, width),
        target=torch.randn(batch, columns, width),
        labels=torch.rand(frames, batch, columns, channels),
        temperature=torch.tensor(math.sqrt(width) / 4),
        top_k=5,
        radius=2,
    ).replace(**options)


# A call for each kernel, named by its op and, after a dash, its form; each takes `batch`. An entry here gets
# checked by `tilefuse check`, and tested for all that every op promises.
SAMPLES: dict[str, Callable[..., Call]] = {
    "nt_xent": nt_xent_call,
    "nt_xent-interleaved": partial(nt_xent_call, interleaved=True, reduction="none"),
    "info_nce": info_nce_call,
    "info_nce-queue": partial(info_nce_call, queue=67, reduction="none"),
    "info_nce-symmetric": partial(info_nce_call, symmetric=True),
    "affinity_readout": affinity_readout_call,
    "gather_tokens": gather_tokens_call,
    "embed_visible": embed_visible_call,
    "scatter_tokens": scatter_tokens_call,
    "masked_mse": partial(masked_mse_call, norm_pix=True),
    "poly": poly_call,
    "dual_stream": dual_stream_call,
    "dual_stream-narrowing": partial(dual_stream_call, widths=(13, 6, 9, 5)),
    "dino_loss": dino_loss_call,
    "dino_head_loss": dino_head_loss_call,
    "ibot_loss": ibot_loss_call,
    "ibot_head_loss": ibot_head_loss_call,
    "koleo": koleo_call,
    "sinkhorn": sinkhorn_call,
    "sinkhorn_center": partial(sinkhorn_call, op="sinkhorn_center"),
    "ema_update_": ema_update_call,
    "knn": knn_call,
    "propagate_labels": propagate_labels_call,
}


def sample(name: str, **sizes: Any) -> Call:
    """SAMPLES[name] on the same numbers each time. It leaves the global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return SAMPLES[name](**sizes)
