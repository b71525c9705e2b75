from typing import Any

from torch import Tensor

from tilefuse import backends
from tilefuse import reference as references
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel, detached
from tilefuse.utils.checks import check_integer
from tilefuse.utils.dtypes import matmul_operands
from tilefuse.utils.sizes import larger, smaller


def propagate_labels(
    reference: Tensor,
    target: Tensor,
    labels: Tensor,
    *,
    temperature: float | Tensor = 0.1,
    top_k: int = 5,
    radius: int | None = 12,
) -> Tensor:
    """Propagates labels from earlier frames to a new one, by top-k attention in a local window.

    Each target position takes its `top_k` greatest dot products with the reference positions in its window,
    over all frames together, and returns `(scores / temperature).softmax(-1) @ labels[matches]`. Nothing is
    normalised. Of equal scores, the earlier in (frame, row, column) order wins. There is no gradient, and
    the matrix of scores is not stored; on a GPU it works within `memory_budget`.

    Paper: Jabri et al., 2020, "Space-Time Correspondence as a Contrastive Random Walk".

    Args:
        reference: (F, H, W, D), the features of at least one earlier frame.
        target: (H, W, D), the features of the frame to label, in the dtype of `reference`.
        labels: (F, H, W, C), the earlier frames' labels, such as one-hot masks, in any floating-point dtype.
        temperature: a number from 1e-30 to 1e30, or a positive, finite tensor of one element.
        top_k: the number of matches. A window with fewer positions uses them all.
        radius: a match is at most this many rows and this many columns away. The window is clipped at the
            border. None allows any distance.

    Returns:
        (H, W, C), in the dtype of `labels`.

    Example:
        >>> import torch, tilefuse
        >>> first = torch.eye(3).view(1, 1, 3, 3)  # one frame of 1×3 positions
        >>> labels = torch.tensor([1.0, 0.0, 0.0]).view(1, 1, 3, 1)
        >>> second = first[0].roll(1, dims=1)  # everything has moved one column to the right
        >>> tilefuse.propagate_labels(first, second, labels, top_k=1).flatten()
        tensor([0., 1., 0.])
    """
    arguments = checks.Arguments()
    arguments.floats("reference", reference, "F", "H", "W", "D")
    arguments.floats("target", target, "H", "W", "D")
    arguments.floats("labels", labels, "F", "H", "W", "C")
    frames, height, width, _ = reference.shape
    if frames == 0:
        raise ValueError("reference must hold at least one frame")
    check_integer("top_k", top_k, least=1)
    if radius is not None:
        check_integer("radius", radius, least=0)
    temperature = detached(checks.temperature(temperature, reference))
    reference, target = matmul_operands(reference=detached(reference), target=detached(target))

    backend = backends.choose("propagate_labels", reference, labels)
    if backend == "reference":
        return references.propagate_labels(
            reference, target, labels, temperature=temperature, top_k=top_k, radius=radius
        )
    max_radius = larger(height, width)
    radius = max_radius if radius is None else smaller(radius, max_radius)
    window = smaller(2 * radius + 1, height) * smaller(2 * radius + 1, width)
    top_k = smaller(top_k, frames * window)
    return _forward(reference, target, detached(labels), temperature, top_k, radius, backend)


def _fake(reference: Tensor, target: Tensor, labels: Tensor, *_: Any) -> Tensor:
    return labels.new_empty(labels.shape[1:])


_forward = Kernel(
    "propagate_labels(Tensor reference, Tensor target, Tensor labels, Tensor temperature, SymInt top_k,"
    " SymInt radius, str backend) -> Tensor",
    "propagate_labels.forward",
    _fake,
)
