"""CLIP's symmetric loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse import backends
from tilefuse.ops import checks
from tilefuse.ops.info_nce import info_nce, symmetric_loss
from tilefuse.reference.precision import widen
from tilefuse.utils.checks import check_integer
from tilefuse.utils.distributed import all_reduce_sum, ddp_mean, gather_pairs, group_of_size
from tilefuse.utils.dtypes import matmul_operands


class ClipLoss(nn.Module):
    """CLIP's symmetric contrastive loss. A drop-in for open_clip's `ClipLoss`, on `tilefuse.info_nce`.

    With `logits = logit_scale * image_features @ text_features.T + logit_bias`, the loss is the mean of the
    cross-entropies over the rows and over the columns. As in open_clip, the features are not normalised.

    Differences from open_clip:

    - Under DDP the gradients are always the global batch's, also without `gather_with_grad`, and the
      ranks' batch sizes may differ.
    - A `logit_scale` that is not positive raises ValueError.
    - There is no cache of labels, so `labels` and `prev_num_logits` are absent.

    Paper: Radford et al., 2021, "Learning Transferable Visual Models From Natural Language Supervision".

    Args:
        local_loss: return the loss of this rank's rows, weighted so that the mean over the ranks is the
            global batch's. Otherwise every rank returns the global batch's loss.
        gather_with_grad: has no effect: gradients always flow back to the rank that made a feature.
        cache_labels: has no effect: the loss needs no labels.
        rank: this process's rank.
        world_size: the number of ranks whose features are gathered.
        use_horovod: must be False. open_clip 3 passes it.
        group: their process group, if not the default one. It overrides `rank` and `world_size`.

    Example:
        >>> import torch
        >>> from tilefuse.nn import ClipLoss
        >>> features = torch.eye(4)
        >>> round(ClipLoss()(features, features, logit_scale=1.0).item(), 3)  # log(1 + 3 / e)
        0.744
    """

    def __init__(
        self,
        local_loss: bool = False,
        gather_with_grad: bool = False,
        cache_labels: bool = False,
        rank: int = 0,
        world_size: int = 1,
        *,
        use_horovod: bool = False,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        check_integer("world_size", world_size, least=1)
        if use_horovod:
            raise ValueError("use_horovod must be False: features are gathered with torch.distributed")
        self.local_loss, self.gather_with_grad, self.cache_labels = local_loss, gather_with_grad, cache_labels
        self.rank, self.world_size = (rank, world_size) if group is None else (group.rank(), group.size())
        self.group = group

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: float | Tensor,
        logit_bias: float | Tensor | None = None,
        output_dict: bool = False,
    ) -> Tensor | dict[str, Tensor]:
        """Returns the loss, or with `output_dict`, `{"contrastive_loss": loss}`.

        The features are (B, D) each. A scale or a bias of more than one element is broadcast over the logits.
        That case is plain PyTorch, and stores them.
        """
        arguments = checks.Arguments()
        arguments.floats("image_features", image_features, "B", "D")
        arguments.floats("text_features", text_features, "B", "D")
        if any(isinstance(x, Tensor) and x.numel() != 1 for x in (logit_scale, logit_bias)):
            loss = self._from_logits(*self._logits(image_features, text_features, logit_scale, logit_bias))
        else:
            loss = self._fused(image_features, text_features, logit_scale, logit_bias)
        return {"contrastive_loss": loss} if output_dict else loss

    def get_logits(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: float | Tensor,
        logit_bias: float | Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the image-to-text and the text-to-image logits, for metrics such as accuracy."""
        return self._logits(image_features, text_features, logit_scale, logit_bias)[:2]

    def get_ground_truth(self, device: torch.device, num_logits: int) -> Tensor:
        """The label of each row of `get_logits`. With `local_loss`, the ranks' batch sizes must be equal."""
        start = self.rank * num_logits if self.local_loss and self.world_size > 1 else 0
        return start + torch.arange(num_logits, device=device)

    def _fused(
        self, images: Tensor, texts: Tensor, scale: float | Tensor, bias: float | Tensor | None
    ) -> Tensor:
        group = group_of_size(self.group, self.world_size)
        images, texts = matmul_operands(image_features=images, text_features=texts)
        backend = backends.choose("info_nce", images, form=" symmetric") if group is None else None
        if backend and backend != "reference":  # the kernels take the scale, which saves a reciprocal
            loss = symmetric_loss(images, texts, scale, backend, normalize=False, inverse=True)
        else:
            temperature = checks.temperature(scale, images, "logit_scale").reciprocal()
            loss = info_nce(
                images, texts, temperature=temperature, symmetric=True, normalize=False, group=group
            )
        if group is not None and not self.local_loss:
            # The value of the global loss, with the gradient of the local one.
            loss = all_reduce_sum(loss, group) / group.size() + (loss - loss.detach())
        if isinstance(bias, Tensor):
            # The softmax is invariant to the bias, but DDP expects a gradient for it.
            loss = loss + 0 * bias.reshape(()).to(loss.dtype)
        return loss

    def _logits(
        self, images: Tensor, texts: Tensor, scale: float | Tensor, bias: float | Tensor | None
    ) -> tuple[Tensor, Tensor, int]:
        """Both matrices of logits, and the label of their first row."""
        group = group_of_size(self.group, self.world_size)
        factor: Any
        factor, shift = (
            x.squeeze() if isinstance(x, Tensor) and x.numel() == 1 else x for x in (scale, bias)
        )

        def logits(rows: Tensor, columns: Tensor) -> Tensor:
            scaled = factor * (rows @ columns.T)
            return scaled if shift is None else scaled + shift

        if group is None:
            return logits(images, texts), logits(texts, images), 0
        all_images, all_texts, start = gather_pairs(images, texts, group)
        if self.local_loss:
            return logits(images, all_texts), logits(texts, all_images), start
        all_logits = logits(all_images, all_texts)
        return all_logits, all_logits.T, 0

    def _from_logits(self, per_image: Tensor, per_text: Tensor, start: int) -> Tensor:
        rows = per_image.shape[0]
        labels = start + torch.arange(rows, device=per_image.device)
        first, second = (F.cross_entropy(widen(x), labels, reduction="sum") for x in (per_image, per_text))
        return ddp_mean(first + second, 2 * rows, group_of_size(self.group, self.world_size))
