from torch import Tensor

from tilefuse import reference
from tilefuse.ops import checks
from tilefuse.utils.checks import check_integer


def info_nce_bound(loss: Tensor, candidates: int) -> Tensor:
    """`log(candidates) - loss`: InfoNCE's lower bound on the views' mutual information, in nats.

    It can never pass log(candidates), and it is a bound only on data that the encoder has not trained on.

    Args:
        loss: the mean loss of `info_nce` or `nt_xent`.
        candidates: how many rows an anchor picks among, its positive included: K + 1 with K negatives,
            B in a batch of B pairs, and 2B - 1 for `nt_xent`.
    """
    checks.Arguments().floats("loss", loss, *getattr(loss, "shape", ()))
    check_integer("candidates", candidates, least=1)
    return reference.info_nce_bound(loss, candidates)
