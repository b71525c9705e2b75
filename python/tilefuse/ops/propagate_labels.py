from typing import Any

from torch import Tensor

from tilefuse import backends
from tilefuse import reference as references
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel, constant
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
    """`(best / temperature).softmax(-1) @ labels[where]`, for each position's `top_k` best matches nearby.

    Its memory is linear in the inputs, past the memory budget. It has no gradient.

    Args:
        reference: (F, H, W, D), the features of earlier frames. Nothing is normalised.
        target: (H, W, D), the features of the frame to label.
        labels: (F, H, W, C), the earlier frames' labels, such as one-hot masks, in any floating-point dtype.
        temperature: a positive number, or a tensor of one element.
        top_k: how many matches count, of all frames together. A smaller window gives all that it has. Of
            equal scores, the earlier in (frame, row, column) order is the better.
        radius: a match is at most this many rows and this many columns away. None allows any.

    Returns:
        (H, W, C), in the dtype of `labels`.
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
    temperature = constant(checks.temperature(temperature, reference))
    reference, target = matmul_operands(reference=constant(reference), target=constant(target))

    backend = backends.choose("propagate_labels", reference, labels)
    if backend == "reference":
        return references.propagate_labels(
            reference, target, labels, temperature=temperature, top_k=top_k, radius=radius
        )
    widest = larger(height, width)
    radius = widest if radius is None else smaller(radius, widest)
    window = smaller(2 * radius + 1, height) * smaller(2 * radius + 1, width)
    top_k = smaller(top_k, frames * window)
    return _forward(reference, target, constant(labels), temperature, top_k, radius, backend)


def _fake(reference: Tensor, target: Tensor, labels: Tensor, *_: Any) -> Tensor:
    return labels.new_empty(labels.shape[1:])


_forward = Kernel(
    "propagate_labels(Tensor reference, Tensor target, Tensor labels, Tensor temperature, SymInt top_k,"
    " SymInt radius, str backend) -> Tensor",
    "propagate_labels.forward",
    _fake,
)
