"""A GAN discriminator that trains with the generator's optimizer, in the same backward pass."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from tilefuse.reference.precision import widen


class Discriminator(nn.Module):
    """Strided convolutions down to 4×4 and a linear layer, for RGB images (B, 3, size, size).

    The weights are stored divided by `rate`, and multiplied by it in use. Adam's step size does not depend on
    the gradient's scale, so the effective learning rate is `rate` times the optimizer's.
    """

    def __init__(self, size: int, width: int, rate: float) -> None:
        super().__init__()
        self.rate, self.layers, channels = rate, nn.Sequential(), 3
        while size > 4:
            self.layers.extend([nn.Conv2d(channels, width, 4, 2, padding=1), nn.LeakyReLU(0.2)])
            size, channels, width = size // 2, width, 2 * width
        self.layers.extend([nn.Flatten(), nn.Linear(channels * size**2, 1)])
        self.layers.to(memory_format=torch.channels_last)
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.div_(rate)

    def losses(self, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the generator's loss and the discriminator's.

        The first has a gradient only for `fake`, and the second only for the discriminator's weights.
        """
        weights = {name: self.rate * x for name, x in self.layers.named_parameters()}
        generator_loss = F.softplus(-self._logits({name: x.detach() for name, x in weights.items()}, fake))
        real_logits, fake_logits = self._logits(weights, torch.cat([real, fake]).detach()).chunk(2)
        return generator_loss.mean(), (F.softplus(-real_logits) + F.softplus(fake_logits)).mean()

    def _logits(self, weights: dict[str, Tensor], images: Tensor) -> Tensor:
        logits = functional_call(self.layers, weights, images.contiguous(memory_format=torch.channels_last))
        return widen(logits)
