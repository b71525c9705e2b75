"""Stacks a list of views into one tensor. Views made by `tensor.chunk()` are not copied."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilefuse import backends
from tilefuse.ops import checks

Views = Tensor | Sequence[Tensor]


def stack_views(name: str, views: Views, width: int | str) -> Tensor:
    """(V, B, width), from such a tensor or V tensors (B, width). It may share their memory: only read it."""
    arguments = checks.Arguments()
    if isinstance(views, Tensor):
        arguments.floats(name, views, "V", "B", width)
        return views
    if len(views) == 0:
        raise ValueError(f"{name} holds no view")
    for index, view in enumerate(views):
        arguments.floats(f"{name}[{index}]", view, "B", width)
    plain = not torch.compiler.is_compiling() and not backends.transforms_active()
    if plain and all(type(view) is Tensor and view.dtype == views[0].dtype for view in views):
        return _Stack.apply(*views)
    return torch.stack(list(views))


def _view_stride(views: Sequence[Tensor]) -> int | None:
    """The stride from one view to the next, if they are evenly spaced in one storage, as chunks are."""
    first = views[0]
    if first.device.type not in ("cpu", "cuda"):
        return None
    step = int(views[1].storage_offset() - first.storage_offset()) if len(views) > 1 else 0
    even = all(
        view.untyped_storage() is first.untyped_storage()
        and view.stride() == first.stride()
        and view.storage_offset() == first.storage_offset() + index * step
        for index, view in enumerate(views)
    )
    return step if even and step >= 0 else None


class _Stack(torch.autograd.Function):
    """torch.stack, without a copy where possible.

    Slicing the views' base tensor instead would bypass their hooks, and give leaf views no gradient.
    """

    @staticmethod
    def forward(ctx: Any, *views: Tensor) -> Tensor:
        first, step = views[0], _view_stride(views)
        shape = len(views), *first.shape
        if step is not None:
            return first.detach().as_strided(shape, (step, *first.stride()))
        if backends.choose("dino_loss", first) == "native":
            # Into huge pages: faulting in small ones costs more than the copy.
            return torch.stack(views, out=backends.launchers("native", "runtime").empty(shape, first.dtype))
        return torch.stack(views)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.unbind(0)
