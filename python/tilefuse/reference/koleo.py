import torch
import torch.nn.functional as F
from torch import Tensor

from tilefuse.reference.precision import widen
from tilefuse.utils.distributed import gather_rows, has_two_rows, mean_share


def koleo(x: Tensor, *, eps: float = 1e-8, group: "torch.distributed.ProcessGroup | None" = None) -> Tensor:
    """KoLeo from the whole matrix of cosines. See `tilefuse.koleo`."""
    everyone, start = (widen(x), 0) if group is None else gather_rows(widen(x), group)
    if not has_two_rows(everyone, group):
        return everyone.sum() * 0
    everyone = F.normalize(everyone, dim=-1, eps=eps)
    rows = everyone[start : start + x.shape[0]]
    own = start + torch.arange(x.shape[0], device=x.device)
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):  # meta has no autocast
        nearest = (rows @ everyone.T).detach().scatter(1, own[:, None], -torch.inf).argmax(1)
    gaps = rows - everyone[nearest]
    gaps = gaps.where((gaps != 0).any(1, keepdim=True), 0)  # equal rows have no direction in which to part
    return mean_share(-((gaps + eps).norm(dim=1) + eps).log().sum(), x.shape[0], group)
