"""What the training loop asks of a method."""

import torch
from torch import Tensor, nn

Batch = tuple[Tensor, ...]


class Method(nn.Module):
    """A batch's loss is `method(*method.views(batch, generator))`.

    All randomness lies in `views`, so the loss is a plain function of the views and the weights.
    """

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        """The arguments of `forward`. By default, the batch itself."""
        return batch
