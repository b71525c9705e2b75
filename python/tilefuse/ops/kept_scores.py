"""When an op keeps its matrix of scores for the backward pass instead of recomputing it.

The contrastive operators take a flag, `keep`. The others have a second operator, NAME_keeping, which appends
the scores to the two rows of its `statistics`.
"""

import torch
from torch import Tensor

_MIN_WIDTH = 64  # below it, recomputing the scores is about as fast as reading them
_SMALL_COUNT = 1 << 20  # scores, or 4 MiB: this many are kept whatever the inputs' size


def may_keep(*features: Tensor | None) -> bool:
    """Whether a backward pass will follow, outside `torch.compile`."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False  # a graph would guard on the sizes, and recompile when they cross the limit
    return any(x is not None and x.requires_grad for x in features)


def worth_keeping(scores: int, backend: str, *features: Tensor) -> bool:
    """The CPU's rule: keep up to 4 MiB of scores, or a quarter as many as `features` have elements."""
    return (
        backend == "native"
        and may_keep(*features)
        and features[0].shape[-1] >= _MIN_WIDTH
        and scores <= max(_SMALL_COUNT, sum(x.numel() for x in features) // 4)
    )
