"""Video colourisation (Vondrick et al., 2018): to copy colours between grey frames, learn to track."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse import affinity_readout
from tilefuse.color import rgb_to_lab
from tilefuse.methods.base import Batch, Method


class VideoColor(Method):
    """Trains on batches of `(clips,)`: (B, F, 3, H, W), sRGB in [0, 1].

    The last frame is the target, and those before it are the references. The encoder maps grey frames
    (N, 1, H, W) to feature maps (N, width, h, w).
    """

    def __init__(
        self, encoder: nn.Module, width: int, *, embedding_width: int = 64, temperature: float = 0.05
    ) -> None:
        super().__init__()
        self.encoder, self.temperature = encoder, temperature
        self.embedding = nn.Linear(width, embedding_width, bias=False)

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        """Lab's lightness (B, F, 1, H, W), which the encoder sees, and its colours ab (B, F, 2, H, W)."""
        (clips,) = batch
        return rgb_to_lab(clips).split([1, 2], dim=2)

    def predict(self, grey: Tensor, reference_colors: Tensor) -> Tensor:
        """The target's colours (B, C, h, w), copied from the references' (B, F-1, C, H, W)."""
        batch, frames = grey.shape[:2]
        if frames < 2:
            raise ValueError(f"a clip needs a reference frame and a target frame; got {frames} frame")
        maps = self.encoder(grey.flatten(0, 1) / 50 - 1)
        rows, columns = maps.shape[2:]
        features = F.normalize(self.embedding(_positions(maps, batch)), dim=-1)
        references, target = features.tensor_split([-rows * columns], dim=1)
        colors = _positions(F.adaptive_avg_pool2d(reference_colors.flatten(0, 1), (rows, columns)), batch)
        copied = affinity_readout(references, target, colors, temperature=self.temperature)
        return copied.mT.unflatten(2, (rows, columns))

    def forward(self, grey: Tensor, colors: Tensor) -> Tensor:
        copied = self.predict(grey, colors[:, :-1])
        rows, columns = copied.shape[2:]
        return F.smooth_l1_loss(copied, F.adaptive_avg_pool2d(colors[:, -1], (rows, columns)))


def _positions(maps: Tensor, batch: int) -> Tensor:
    """(B*F, C, h, w) -> (B, F*h*w, C)."""
    return maps.movedim(1, -1).reshape(batch, -1, maps.shape[1])
