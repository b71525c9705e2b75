from torch import Tensor

from tilefuse import reference
from tilefuse.ops import checks
from tilefuse.utils.checks import check_integer


def info_nce_bound(loss: Tensor, candidates: int) -> Tensor:
    """`log(candidates) - loss`: InfoNCE's lower bound on the views' mutual information, in nats.

    It never exceeds log(candidates), and it is a bound only on data that the encoder has not trained on.

    Paper: van den Oord et al., 2018, "Representation Learning with Contrastive Predictive Coding".

    Args:
        loss: the mean loss of `info_nce` or `nt_xent`, of any shape.
        candidates: the number of candidates per anchor, its positive included: K + 1 with K negatives,
            B in a batch of B pairs, and 2B - 1 for `nt_xent`.

    Returns:
        The bound, in the shape of `loss`.

    Example:
        >>> import torch, tilefuse
        >>> loss = tilefuse.info_nce(torch.eye(8), torch.eye(8), temperature=0.01)
        >>> round(tilefuse.info_nce_bound(loss, 8).item(), 3)  # log(8)
        2.079
    """
    checks.Arguments().floats("loss", loss, *getattr(loss, "shape", ()))
    check_integer("candidates", candidates, least=1)
    return reference.info_nce_bound(loss, candidates)
