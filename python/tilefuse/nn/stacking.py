"""Lists of views as one tensor, without a copy where they already lie in one."""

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


def _spacing(views: Sequence[Tensor]) -> int | None:
    """The stride from view to view, if they lie evenly and in order in one storage, as chunks do."""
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
    """torch.stack. Each view gets its own gradient: a view of their base would pass hooks and leaves by."""

    @staticmethod
    def forward(ctx: Any, *views: Tensor) -> Tensor:
        first, step = views[0], _spacing(views)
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
