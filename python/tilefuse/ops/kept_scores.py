"""When an op keeps its matrix of scores for the backward pass, and does not compute it again.

The contrastive operators take a flag. The others have a twin, NAME_keeping, whose `statistics` have the
scores after their two rows.
"""

import torch
from torch import Tensor

_LEAST_WIDTH = 64  # narrower features are multiplied about as quickly as scores are read
_ALWAYS_SMALL = 1 << 20  # scores


def may_keep(*features: Tensor | None) -> bool:
    """Whether a backward pass will want the scores of these features."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False  # a graph would be tied to the sizes on one side of the limit
    return any(x is not None and x.requires_grad for x in features)


def worth_keeping(scores: int, backend: str, *features: Tensor) -> bool:
    """On the CPU, where memory may grow by 4 MiB, or by a quarter of the count of the `features`."""
    return (
        backend == "native"
        and may_keep(*features)
        and features[0].shape[-1] >= _LEAST_WIDTH
        and scores <= max(_ALWAYS_SMALL, sum(x.numel() for x in features) // 4)
    )
