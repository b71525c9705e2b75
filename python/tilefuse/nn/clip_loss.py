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
from tilefuse.utils.distributed import gather_pairs, mean_share, or_world, total
from tilefuse.utils.dtypes import matmul_operands


class ClipLoss(nn.Module):
    """open_clip's ClipLoss, on `tilefuse.info_nce`. As there, the features are not normalised.

    With several ranks, each computes its own rows, and under DDP the gradients are the whole batch's.

    Args:
        local_loss: return this rank's share of the loss, whose mean over the ranks is the whole batch's.
            Otherwise every rank returns the whole batch's.
        gather_with_grad: has no effect: gradients always flow back to the rank that made a feature.
        cache_labels: has no effect: the loss needs no labels.
        rank, world_size: this process's place among the ranks that share their features.
        group: those ranks, if not all.
    """

    def __init__(
        self,
        local_loss: bool = False,
        gather_with_grad: bool = False,
        cache_labels: bool = False,
        rank: int = 0,
        world_size: int = 1,
        *,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        check_integer("world_size", world_size, least=1)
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
        """The loss of pairs of features, (B, D) each; with `output_dict`, as {"contrastive_loss": loss}.

        A scale or a bias of more than one element is broadcast over the logits, which are then stored.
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
        """The images' logits over the texts, and the texts' over the images, for accuracies and the like."""
        return self._logits(image_features, text_features, logit_scale, logit_bias)[:2]

    def get_ground_truth(self, device: torch.device, num_logits: int) -> Tensor:
        """The right column for each row of `get_logits`. With `local_loss`, the batches must be equal."""
        start = self.rank * num_logits if self.local_loss and self.world_size > 1 else 0
        return start + torch.arange(num_logits, device=device)

    def _ranks(self) -> "torch.distributed.ProcessGroup | None":
        if self.world_size == 1:
            return None
        group = or_world(self.group)
        running = 1 if group is None else group.size()
        if running != self.world_size:
            raise ValueError(f"world_size is {self.world_size}, but torch.distributed has {running}")
        return group

    def _fused(
        self, images: Tensor, texts: Tensor, scale: float | Tensor, bias: float | Tensor | None
    ) -> Tensor:
        group = self._ranks()
        images, texts = matmul_operands(image_features=images, text_features=texts)
        backend = backends.choose("info_nce", images, form=" symmetric") if group is None else None
        if backend and backend != "reference":  # the kernels take the scale itself, so no launch inverts it
            loss = symmetric_loss(images, texts, scale, backend, normalize=False, inverse=True)
        else:
            temperature = checks.temperature(scale, images, "logit_scale").reciprocal()
            loss = info_nce(
                images, texts, temperature=temperature, symmetric=True, normalize=False, group=group
            )
        if group is not None and not self.local_loss:
            # The whole batch's value, with the share's gradient.
            loss = total(loss, group) / group.size() + (loss - loss.detach())
        if isinstance(bias, Tensor):
            # A softmax ignores it, but DDP awaits its gradient.
            loss = loss + 0 * bias.reshape(()).to(loss.dtype)
        return loss

    def _logits(
        self, images: Tensor, texts: Tensor, scale: float | Tensor, bias: float | Tensor | None
    ) -> tuple[Tensor, Tensor, int]:
        """Both matrices, and the column of the first row's answer."""
        group = self._ranks()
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
        whole = logits(all_images, all_texts)
        return whole, whole.T, 0

    def _from_logits(self, per_image: Tensor, per_text: Tensor, start: int) -> Tensor:
        rows = per_image.shape[0]
        answers = start + torch.arange(rows, device=per_image.device)
        first, second = (F.cross_entropy(widen(x), answers, reduction="sum") for x in (per_image, per_text))
        return mean_share(first + second, 2 * rows, self._ranks())
