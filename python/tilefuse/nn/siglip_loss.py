"""SigLIP's sigmoid loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.ops import checks
from tilefuse.ops.siglip_loss import siglip_loss
from tilefuse.reference.precision import widen
from tilefuse.utils.checks import check_choice, check_integer
from tilefuse.utils.distributed import ddp_mean, gather_rows, group_of_size


class SigLipLoss(nn.Module):
    """SigLIP's pairwise sigmoid loss. A drop-in for open_clip's `SigLipLoss`, on `tilefuse.siglip_loss`.

    As in open_clip, the features are not normalised, and each rank returns the loss of its own images against
    all ranks' texts. Unlike there, the ranks' batch sizes may differ.

    Paper: Zhai et al., 2023, "Sigmoid Loss for Language Image Pre-Training".

    Args:
        cache_labels: has no effect: the loss needs no labels.
        rank: this process's rank.
        world_size: the number of ranks whose texts are gathered.
        dist_impl: "bidir", "shift", "reduce" or "gather". They give one result, and the texts are gathered.
        chunk_size: has no effect: the logits are never stored.
        group: the ranks' process group, if not the default one. It overrides `rank` and `world_size`.

    Example:
        >>> import torch
        >>> from tilefuse.nn import SigLipLoss
        >>> features = torch.eye(2)
        >>> round(SigLipLoss()(features, features, 2.0, -1.0).item(), 3)  # 2 log(1 + 1 / e)
        0.627
    """

    def __init__(
        self,
        cache_labels: bool = False,
        rank: int = 0,
        world_size: int = 1,
        dist_impl: str | None = None,
        chunk_size: int = 0,
        *,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        check_integer("world_size", world_size, least=1)
        self.cache_labels, self.dist_impl, self.chunk_size = cache_labels, dist_impl or "gather", chunk_size
        check_choice("dist_impl", self.dist_impl, ("bidir", "shift", "reduce", "gather"))
        self.rank, self.world_size = (rank, world_size) if group is None else (group.rank(), group.size())
        self.group = group

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: float | Tensor,
        logit_bias: float | Tensor | None,
        output_dict: bool = False,
    ) -> Tensor | dict[str, Tensor]:
        """Returns the loss of two (B, D) tensors, or with `output_dict`, `{"contrastive_loss": loss}`.

        A scale or a bias of more than one element is broadcast over the logits. That case is plain PyTorch,
        and stores them.
        """
        arguments = checks.Arguments()
        arguments.floats("image_features", image_features, "B", "D")
        arguments.floats("text_features", text_features, "B", "D")
        group, bias = group_of_size(self.group, self.world_size), 0.0 if logit_bias is None else logit_bias
        if any(isinstance(x, Tensor) and x.numel() != 1 for x in (logit_scale, bias)):
            texts, start = (text_features, 0) if group is None else gather_rows(text_features, group)
            logits = widen(self.get_logits(image_features, texts, logit_scale, bias))
            signed = logits.diagonal_scatter(-logits.diagonal(start), start)
            loss = ddp_mean(F.softplus(signed).sum(), len(logits), group)
        else:
            loss = siglip_loss(
                image_features, text_features, scale=logit_scale, bias=bias, normalize=False, group=group
            )
        return {"contrastive_loss": loss} if output_dict else loss

    def get_logits(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: float | Tensor,
        logit_bias: float | Tensor | None = None,
    ) -> Tensor:
        """Returns the logits of these images against these texts, for metrics such as accuracy."""
        logits = logit_scale * (image_features @ text_features.T)
        return logits if logit_bias is None else logits + logit_bias

    def get_ground_truth(
        self, device: torch.device, dtype: torch.dtype, num_logits: int, negative_only: bool = False
    ) -> Tensor:
        """The sign of each logit of `get_logits`: 1 for a positive, and otherwise -1."""
        signs = torch.full((num_logits, num_logits), -1, device=device, dtype=dtype)
        return signs if negative_only else signs.fill_diagonal_(1)
