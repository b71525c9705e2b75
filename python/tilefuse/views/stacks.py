"""One random augmentation applied to several aligned images, such as a clip's frames."""

import torch
from torch import Tensor

from tilefuse.reference.render_views import Draws
from tilefuse.views.view import View


def stack_views(
    view: View, pixels: Tensor, generator: torch.Generator, sizes: Tensor | None = None, shake: float = 0.0
) -> Tensor:
    """(B, 3·F, H, W) -> (B, F, 3, size, size). A sample's F frames get the same crop, flip and jitter.

    `shake` simulates camera shake: each frame's crop is then shifted by up to that fraction of its side.
    """
    batch, frames = len(pixels), pixels.shape[1] // 3
    draws = Draws(*(x.repeat_interleave(frames, 0) for x in view.draw(pixels[:, :3], generator, sizes, 1)))
    if shake:
        corners, sides = draws.boxes.chunk(2, dim=1)
        max_corners = torch.stack([pixels.shape[2] - sides[:, 0], pixels.shape[3] - sides[:, 1]], dim=1)
        low, high = (corners - shake * sides).clamp(min=0), (corners + shake * sides).minimum(max_corners)
        uniforms = torch.rand(corners.shape, generator=generator, device=generator.device).to(corners)
        draws = draws._replace(boxes=torch.cat([low.lerp(high, uniforms), sides], dim=1))
    images = pixels.reshape(batch * frames, 3, *pixels.shape[2:])
    return view.render(images, draws).unflatten(0, (batch, frames))
