"""sentence-transformers' in-batch losses, on `tilefuse.info_nce`."""

from typing import Any

import torch
from torch import Tensor

from tilefuse.ops.info_nce import info_nce
from tilefuse.utils.distributed import gather_rows, group_or_world
from tilefuse.utils.extras import train_extra

with train_extra():
    from sentence_transformers import util
    from sentence_transformers.sentence_transformer import losses

__all__ = ["CachedMultipleNegativesRankingLoss", "MultipleNegativesRankingLoss"]


class MultipleNegativesRankingLoss(losses.MultipleNegativesRankingLoss):
    """A subclass of sentence-transformers' loss, with the same arguments, that stores no matrix of scores.

    It fuses `cos_sim` and `dot_score`, any number of columns of negatives, `gather_across_devices`, and the
    directions "query_to_doc" and "doc_to_query" in either partition mode. Another similarity or direction,
    or hardness weighting, runs the library's own code.

    Example:
        >>> import torch
        >>> from tilefuse.integrations.sentence_transformers import MultipleNegativesRankingLoss
        >>> loss = MultipleNegativesRankingLoss(model=None, scale=1.0)
        >>> round(loss.compute_loss_from_embeddings([torch.eye(4), torch.eye(4)], None).item(), 3)
        0.744
    """

    def compute_loss_from_embeddings(self, embeddings: list[Tensor], labels: Tensor | None) -> Tensor:
        """The loss of the anchors, the positives and any columns of negatives, (B, D) each."""
        if _can_fuse(self, embeddings):
            return _fused_loss(self, embeddings)
        return super().compute_loss_from_embeddings(embeddings, labels)


class CachedMultipleNegativesRankingLoss(losses.CachedMultipleNegativesRankingLoss):
    """A subclass of sentence-transformers' cached loss, which scores the whole batch in one fused call.

    The library's gradient cache still runs the encoder in mini-batches. The same options are fused as in
    `MultipleNegativesRankingLoss`.

    Example:
        >>> import torch
        >>> from tilefuse.integrations.sentence_transformers import CachedMultipleNegativesRankingLoss
        >>> loss = CachedMultipleNegativesRankingLoss([torch.nn.Identity()], scale=1.0)
        >>> mini_batches = list(torch.eye(4).split(2))
        >>> round(loss.calculate_loss([mini_batches, mini_batches]).item(), 3)
        0.744
    """

    def calculate_loss(
        self, reps: list[list[Tensor]], labels: Tensor | None = None, *, with_backward: bool = False
    ) -> Tensor:
        """The loss of each column's mini-batches of embeddings. `with_backward` fills their `.grad`."""
        embeddings = [torch.cat(column) for column in reps]
        if not _can_fuse(self, embeddings):
            return super().calculate_loss(reps, labels, with_backward=with_backward)
        loss = _fused_loss(self, embeddings)
        if with_backward:
            loss.backward()
        return loss.detach() if with_backward else loss


def _can_fuse(loss: Any, embeddings: list[Tensor]) -> bool:
    return (
        len(embeddings) >= 2
        and embeddings[0].shape == embeddings[1].shape
        and all(x.layout == torch.strided and x.dtype == embeddings[0].dtype for x in embeddings)
        and loss.similarity_fct in (util.cos_sim, util.dot_score)
        and set(loss.directions) <= {"query_to_doc", "doc_to_query"}
        and not (loss.hardness_mode and loss.hardness_strength)
    )


def _fused_loss(loss: Any, embeddings: list[Tensor]) -> Tensor:
    queries, documents, *columns = embeddings
    group = group_or_world(None) if loss.gather_across_devices else None
    negatives = torch.cat(columns) if columns else None
    if negatives is not None and group is not None:
        negatives, _ = gather_rows(negatives, group)
    options: dict[str, Any] = {
        "temperature": 1 / loss.scale,
        "normalize": loss.similarity_fct is util.cos_sim,
        "reduction": "none",
        "group": group,
    }
    both, joint = "doc_to_query" in loss.directions, loss.partition_mode == "joint"
    if both and not joint and negatives is None:
        return info_nce(queries, documents, symmetric=True, **options).mean()
    by_query = info_nce(queries, documents, negatives, in_batch=True, **options)
    if not both:
        return by_query.mean()
    # Each is logsumexp - the positive's logit, so logaddexp joins their denominators.
    by_document = info_nce(documents, queries, **options)
    return (torch.logaddexp(by_query, by_document) if joint else (by_query + by_document) / 2).mean()
