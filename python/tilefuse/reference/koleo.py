import torch
import torch.nn.functional as F
from torch import Tensor

from tilefuse.reference.precision import widen
from tilefuse.utils.distributed import ddp_mean, gather_rows, has_two_rows


def koleo(x: Tensor, *, eps: float = 1e-8, group: "torch.distributed.ProcessGroup | None" = None) -> Tensor:
    """KoLeo from the whole matrix of cosines. See `tilefuse.koleo`."""
    all_rows, start = (widen(x), 0) if group is None else gather_rows(widen(x), group)
    if not has_two_rows(all_rows, group):
        return all_rows.sum() * 0
    all_rows = F.normalize(all_rows, dim=-1, eps=eps)
    rows = all_rows[start : start + x.shape[0]]
    diagonal = start + torch.arange(x.shape[0], device=x.device)
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):  # meta has no autocast
        nearest = (rows @ all_rows.T).detach().scatter(1, diagonal[:, None], -torch.inf).argmax(1)
    differences = rows - all_rows[nearest]
    # Equal rows give each other no gradient: its direction would be undefined.
    differences = differences.where((differences != 0).any(1, keepdim=True), 0)
    return ddp_mean(-((differences + eps).norm(dim=1) + eps).log().sum(), x.shape[0], group)
