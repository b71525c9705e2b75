"""One random view of several aligned pictures, such as a clip's frames."""

import torch
from torch import Tensor

from tilefuse.reference.render_views import Draws
from tilefuse.views.view import View


def stack_views(
    view: View, pixels: Tensor, generator: torch.Generator, sizes: Tensor | None = None, shake: float = 0.0
) -> Tensor:
    """(B, 3·F, H, W) -> (B, F, 3, size, size). A sample's F pictures share their crop, flip and colours.

    With `shake`, each picture's crop then moves by up to that fraction of its side, as a camera would.
    """
    batch, frames = len(pixels), pixels.shape[1] // 3
    draws = Draws(*(x.repeat_interleave(frames, 0) for x in view.draw(pixels[:, :3], generator, sizes, 1)))
    if shake:
        corners, sides = draws.boxes.chunk(2, dim=1)
        room = torch.stack([pixels.shape[2] - sides[:, 0], pixels.shape[3] - sides[:, 1]], dim=1)
        least, most = (corners - shake * sides).clamp(min=0), (corners + shake * sides).minimum(room)
        uniforms = torch.rand(corners.shape, generator=generator, device=generator.device).to(corners)
        draws = draws._replace(boxes=torch.cat([least.lerp(most, uniforms), sides], dim=1))
    pictures = pixels.reshape(batch * frames, 3, *pixels.shape[2:])
    return view.render(pictures, draws).unflatten(0, (batch, frames))
