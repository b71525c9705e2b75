"""A kNN score during training, on a fixed sample of the training images. It never reads a test split."""

import torch
from torch import Tensor, nn

from tilefuse import knn
from tilefuse.data import Images
from tilefuse.data.images import random_indices
from tilefuse.encoders.inference import Preprocessing, encode_batches, explain_input_errors

NEIGHBOURS, TEMPERATURE = 20, 0.07
_BATCHES, _MAX_IMAGES = 16, 4096  # a score costs about as much as a few steps


class KnnMonitor:
    """Each image of the sample is classified by the weighted vote of its nearest others."""

    def __init__(self, images: Images, labels: Tensor, batch_size: int) -> None:
        self.images, self.labels, self.batch_size = images, labels, batch_size

    @classmethod
    def for_images(cls, images: Images, batch_size: int) -> "KnnMonitor | None":
        """None unless they are plain images of two classes or more."""
        if not images.are_plain:
            return None
        sample = images.subset(random_indices(len(images), min(_BATCHES * batch_size, _MAX_IMAGES), seed=0))
        if (labels := sample.own_labels()) is None:
            return None
        classes, labels = labels.unique(return_inverse=True)
        return cls(sample, labels, min(batch_size, 128)) if 1 < len(classes) < len(sample) else None

    def score(self, encoder: nn.Module, device: torch.device) -> float:
        """The top-1 accuracy, in percent. The encoder is on the CPU before and after."""
        preprocessing = Preprocessing.from_encoder(encoder)
        try:
            with explain_input_errors("plain RGB images"):
                batches = list(
                    encode_batches(encoder.to(device), self.images, preprocessing, self.batch_size)
                )
        finally:
            encoder.cpu()
        features = torch.cat([outputs[0].float() for outputs, _ in batches])
        labels = self.labels[torch.cat([rows for _, rows in batches])].to(features.device)
        cosines, nearest = knn(features, features, min(NEIGHBOURS + 1, len(features)))
        # An image need not be its own first neighbour, if it has duplicates.
        is_self = nearest == torch.arange(len(features), device=features.device)[:, None]
        tally = votes(cosines.masked_fill(is_self, -1), labels[nearest], TEMPERATURE, int(labels.max()) + 1)
        return 100 * (tally.argmax(1) == labels).double().mean().item()


def votes(cosines: Tensor, labels: Tensor, temperature: float, classes: int) -> Tensor:
    """Cosines (Q, k) and labels (Q, k) -> (Q, classes), in float64 so that no weight underflows."""
    weights = ((cosines - cosines.amax(1, keepdim=True)).double() / temperature).exp()
    return weights.new_zeros(len(weights), classes).scatter_add_(1, labels, weights)
