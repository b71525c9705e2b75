"""Near-duplicate rows of features, by cosine similarity."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tilefuse.ops.knn import knn

_BLOCK = 1024
_ROUNDING = 1e-5  # equal features may have a cosine just under 1


def near_duplicates(rows: Tensor, threshold: float, *, protected: int = 0) -> tuple[Tensor, Tensor]:
    """Takes the features (N, D) in order, and drops each whose cosine to a kept one reaches `threshold`.

    DINOv2 keeps one image of each connected component. That needs its copy detector: under an ordinary
    encoder, chains of neighbours join unlike images. Here every dropped row is itself near a kept one.

    Returns:
        For each row, the nearest row kept before it if it is dropped and else itself (N,), and their cosines
        (N,). The first `protected` rows are always kept.
    """
    check_threshold(threshold)
    if rows.ndim != 2 or not rows.isfinite().all():
        raise ValueError("rows must be finite features (N, D)")
    keepers, cosines = torch.arange(len(rows)), torch.ones(len(rows))
    bank = torch.empty(rows.shape, device=rows.device)  # the kept rows, in the first len(kept) places
    kept = keepers[:protected].clone()
    bank[:protected] = rows[:protected]
    for start in range(len(kept), len(rows), _BLOCK):
        block = F.normalize(rows[start : start + _BLOCK].detach().float())
        best, nearest = torch.full((len(block),), -2.0), torch.zeros(len(block), dtype=torch.int64)
        if len(kept):
            best, places = (x[:, 0].cpu() for x in knn(block, bank[: len(kept)], 1))
            nearest = kept[places]
        within = (block.double() @ block.double().T).float().cpu()  # float64 is safe from TF32 and autocast
        fresh = []
        for row in range(len(block)):
            if best[row] >= threshold - _ROUNDING:
                keepers[start + row], cosines[start + row] = nearest[row], best[row].clamp(max=1)
            else:
                fresh.append(row)
                nearest.masked_fill_(within[row] > best, start + row)
                best = torch.maximum(best, within[row])
        bank[len(kept) : len(kept) + len(fresh)] = block[fresh]
        kept = torch.cat([kept, start + torch.tensor(fresh, dtype=torch.int64)])
    return keepers, cosines


def check_threshold(threshold: float) -> None:
    if not 0 < threshold <= 1:
        raise ValueError(f"threshold is a cosine above 0 and at most 1; got {threshold}")
