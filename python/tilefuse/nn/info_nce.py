"""InfoNCE against the batch, shared negatives, or each query's own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.ops import checks
from tilefuse.ops.info_nce import info_nce
from tilefuse.reference.precision import widen
from tilefuse.utils.checks import check_choice
from tilefuse.utils.dtypes import matmul_operands

_NEGATIVE_MODES = ("unpaired", "paired")


class InfoNCE(nn.Module):
    """The InfoNCE loss. A drop-in for info-nce-pytorch's `InfoNCE`, on `tilefuse.info_nce`.

    Each query's loss is the cross-entropy of its cosines / temperature, with its own key as the target.
    Unlike there, a temperature that is not positive raises ValueError.

    Paper: van den Oord et al., 2018, "Representation Learning with Contrastive Predictive Coding".

    Args:
        temperature: a positive number, or an nn.Parameter of one element, which is learnt.
        reduction: "mean", "sum" or "none".
        negative_mode: "unpaired" takes negatives (M, D) that are common to all queries. "paired" takes
            (B, M, D), each query's own. Those are D times as large as their logits, so fusing would save
            nothing, and that mode is plain PyTorch.

    Example:
        >>> import torch
        >>> from tilefuse.nn import InfoNCE
        >>> rows = torch.eye(8)
        >>> round(InfoNCE(temperature=1.0)(rows[:2], rows[:2], rows[2:]).item(), 3)  # log(1 + 6 / e)
        1.165
    """

    def __init__(
        self, temperature: float | Tensor = 0.1, reduction: str = "mean", negative_mode: str = "unpaired"
    ) -> None:
        super().__init__()
        check_choice("reduction", reduction, checks.REDUCTIONS)
        check_choice("negative_mode", negative_mode, _NEGATIVE_MODES)
        self.temperature, self.reduction, self.negative_mode = temperature, reduction, negative_mode

    def forward(self, query: Tensor, positive_key: Tensor, negative_keys: Tensor | None = None) -> Tensor:
        """Takes queries and keys (B, D). Without `negative_keys`, the other keys are the negatives."""
        paired = self.negative_mode == "paired"
        arguments = checks.Arguments()
        arguments.floats("query", query, "B", "D")
        arguments.floats("positive_key", positive_key, "B", "D")
        arguments.optional_floats(
            "negative_keys", negative_keys, *(("B", "M", "D") if paired else ("M", "D"))
        )
        if negative_keys is None or not paired:
            return info_nce(
                query, positive_key, negative_keys, temperature=self.temperature, reduction=self.reduction
            )

        temperature = checks.temperature(self.temperature, query)
        operands = matmul_operands(query=query, positive_key=positive_key, negative_keys=negative_keys)
        with torch.autocast(query.device.type, enabled=False):
            query, key, negatives = (F.normalize(widen(x), dim=-1) for x in operands)
            cosines = torch.cat(
                [(query * key).sum(1, keepdim=True), (negatives @ query[..., None])[..., 0]], 1
            )
            labels = cosines.new_zeros(query.shape[0], dtype=torch.int64)
            return F.cross_entropy(cosines / temperature, labels, reduction=self.reduction)

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}, negative_mode={self.negative_mode!r}"
