"""Finds near-duplicate feature vectors by cosine similarity."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tilefuse.ops.knn import knn

_BLOCK = 1024
_TOLERANCE = 1e-5  # equal features may have a cosine just under 1


def near_duplicates(rows: Tensor, threshold: float, *, protected: int = 0) -> tuple[Tensor, Tensor]:
    """Greedy deduplication: drops each row whose cosine to an earlier kept row reaches `threshold`.

    Oquab et al., 2023, "DINOv2: Learning Robust Visual Features without Supervision", instead keep one
    image per connected component. That relies on their copy-detection model: with an ordinary encoder,
    chains of neighbours connect unrelated images. Here every dropped row is close to a kept one.

    The search is exact. It takes O(N²D) time and O(ND) memory.

    Args:
        rows: The features (N, D), in order of priority. They need not be normalised.
        threshold: The cosine similarity, in (0, 1], at or above which a row is a duplicate.
        protected: The number of leading rows that are always kept.

    Returns:
        Each row's representative (N,), and the cosine to it (N,), both on the CPU. A kept row represents
        itself. A dropped row gets the most similar kept row before it.

    Example:
        >>> import torch
        >>> from tilefuse.curation import near_duplicates
        >>> rows = torch.tensor([[1.0, 0.0], [0.0, 1.0], [2.0, 0.1]])
        >>> near_duplicates(rows, threshold=0.95)
        (tensor([0, 1, 0]), tensor([1.0000, 1.0000, 0.9988]))
    """
    check_threshold(threshold)
    if rows.ndim != 2 or not rows.isfinite().all():
        raise ValueError("rows must be finite features (N, D)")
    representatives, cosines = torch.arange(len(rows)), torch.ones(len(rows))
    bank = torch.empty(rows.shape, device=rows.device)  # bank[: len(kept)] holds the kept rows
    kept = representatives[:protected].clone()
    bank[:protected] = rows[:protected]
    for start in range(len(kept), len(rows), _BLOCK):
        block = F.normalize(rows[start : start + _BLOCK].detach().float())
        best, nearest = torch.full((len(block),), -2.0), torch.zeros(len(block), dtype=torch.int64)
        if len(kept):
            best, bank_indices = (x[:, 0].cpu() for x in knn(block, bank[: len(kept)], 1))
            nearest = kept[bank_indices]
        within = (block.double() @ block.double().T).float().cpu()  # float64 avoids TF32 and autocast
        newly_kept = []
        for row in range(len(block)):
            if best[row] >= threshold - _TOLERANCE:
                representatives[start + row], cosines[start + row] = nearest[row], best[row].clamp(max=1)
            else:
                newly_kept.append(row)
                nearest.masked_fill_(within[row] > best, start + row)
                best = torch.maximum(best, within[row])
        bank[len(kept) : len(kept) + len(newly_kept)] = block[newly_kept]
        kept = torch.cat([kept, start + torch.tensor(newly_kept, dtype=torch.int64)])
    return representatives, cosines


def check_threshold(threshold: float) -> None:
    if not 0 < threshold <= 1:
        raise ValueError(f"threshold is a cosine above 0 and at most 1; got {threshold}")
