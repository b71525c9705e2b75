"""Context encoders (Pathak et al., 2016): fill a hole in an image, near the truth and so as to look real."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

from tilefuse import masked_mse, random_masking
from tilefuse.encoders import create_encoder
from tilefuse.methods.base import Batch
from tilefuse.methods.decoder import decoder, map_side
from tilefuse.methods.discriminator import Discriminator
from tilefuse.methods.parts import augmented, with_global_batch_norm
from tilefuse.methods.pretext import Pretext
from tilefuse.methods.settings import Settings
from tilefuse.pictures.reconstruction import unpatchify
from tilefuse.pictures.sheet import colors, plain_views, sheet, shown
from tilefuse.utils.checks import check_choice
from tilefuse.views import View

PATTERNS = ("center", "block", "random")

_MOST_SPREAD = 2**26  # weights


class Inpainting(Pretext):
    """The encoder is a timm convnet. A hole is made of patches, `mask_ratio` of them, in the mean colour.

    The loss that is returned has the generator's value, and the discriminator's gradient as well.
    """

    def __init__(
        self,
        encoder: Any,
        view: View,
        *,
        patch_size: int = 4,
        mask_ratio: float = 0.25,
        mask_pattern: str = "center",
        reconstruction_weight: float = 0.999,
        adversarial_weight: float = 0.001,
        decoder_width: int = 256,
        discriminator_width: int = 64,
        discriminator_rate: float = 0.1,
    ) -> None:
        super().__init__()
        check_choice("mask_pattern", mask_pattern, PATTERNS)
        if not reconstruction_weight and not adversarial_weight:
            raise ValueError(
                "reconstruction_weight and adversarial_weight are both 0, so nothing would train"
            )
        if view.size % patch_size:
            raise ValueError(f"patch_size must divide image_size, {view.size}; got {patch_size}")
        self.encoder, self.view = encoder, view
        self.patch_size, self.grid = patch_size, view.size // patch_size
        self.mask_ratio, self.mask_pattern = mask_ratio, mask_pattern
        self.reconstruction_weight, self.adversarial_weight = reconstruction_weight, adversarial_weight
        self.margin = round(self.grid * (1 - mask_ratio**0.5) / 2)  # patches around a central hole
        patches, central = self.grid**2, mask_pattern == "center"
        kept = (
            patches - max(0, self.grid - 2 * self.margin) ** 2 if central else int(patches * (1 - mask_ratio))
        )
        if not 0 < kept < patches:
            raise ValueError(
                f"mask_ratio must hide some of the {patches} patches and keep some; got {mask_ratio}"
            )

        # The paper's channel-wise fully connected layer: within a channel, each place hears every other.
        side, width = map_side(encoder), encoder.num_features
        if width * side**4 > _MOST_SPREAD:
            raise ValueError(
                f"the encoder's last map, {side}×{side}×{width}, is too large to connect fully: "
                "lower image_size, or use an encoder with a larger stride, such as resnet18"
            )
        self.spread = nn.Parameter(torch.eye(side**2).repeat(width, 1, 1))
        self.decoder = decoder(width, side, decoder_width, 3 * patch_size**2, self.grid)
        self.discriminator = (
            Discriminator(view.size, discriminator_width, discriminator_rate) if adversarial_weight else None
        )

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        """Whole images, and their masks (B, L), true where a patch is hidden."""
        images = augmented(self.view, batch, generator)
        return images, self._masks(images, generator)

    def predict(self, images: Tensor, mask: Tensor) -> Tensor:
        """Every patch's pixels (B, L, P*P*3), from the patches that are not hidden."""
        maps = self.encoder.forward_features(images.masked_fill(self.holes(mask), 0))
        mixed = torch.einsum("bcp,cpq->bcq", maps.flatten(2), self.spread).reshape(maps.shape)
        return self.decoder(mixed.contiguous(memory_format=torch.channels_last)).flatten(2).mT

    def holes(self, mask: Tensor) -> Tensor:
        """The mask in pixels, (B, 1, H, W)."""
        return unpatchify(mask[..., None].expand(-1, -1, self.patch_size**2), self.patch_size, self.view.size)

    def forward(self, images: Tensor, mask: Tensor) -> Tensor:
        pixels = self.predict(images, mask)
        error = masked_mse(pixels, images, mask, patch_size=self.patch_size)
        self.figures = {"squared_error": error.detach()}
        loss = self.reconstruction_weight * error
        if self.discriminator is None:
            return loss
        # It sees the hole alone. With the rest, it would only look for the seam.
        holes = self.holes(mask)
        real, painted = images * holes, unpatchify(pixels, self.patch_size, self.view.size) * holes
        fooling, judging = self.discriminator.losses(real, painted)
        self.figures |= {"adversarial_loss": fooling.detach(), "discriminator_loss": judging.detach()}
        return loss + self.adversarial_weight * fooling + (judging - judging.detach())

    def pictures(self, batch: Batch, generator: torch.Generator) -> dict[str, Figure]:
        images = plain_views(batch, self.encoder)
        mask = self._masks(images, generator)
        with shown(self):
            pixels = self.predict(images, mask)
        original, holes = colors(images), self.holes(mask)
        painted = colors(unpatchify(pixels, self.patch_size, self.view.size)).where(holes, original)
        columns = {"masked": original.masked_fill(holes, 0.5), "filled": painted, "original": original}
        return {"inpainting": sheet("Holes, as the network fills them", columns)}

    def _masks(self, images: Tensor, generator: torch.Generator) -> Tensor:
        if self.mask_pattern == "center":
            hole = torch.ones(2 * [self.grid - 2 * self.margin], dtype=torch.bool, device=images.device)
            return F.pad(hole, 4 * [self.margin]).flatten().repeat(len(images), 1)
        return random_masking(
            len(images),
            (self.grid, self.grid),
            self.mask_ratio,
            pattern=self.mask_pattern,
            generator=generator,
            device=images.device,
        )[1]


@dataclass(frozen=True, kw_only=True)
class InpaintingSettings(Settings):
    encoder: str = "resnet50"
    image_size: int = 128
    batch_size: int = 64
    epochs: int = 110
    learning_rate: float = 2e-3
    betas: tuple[float, float] = (0.5, 0.999)
    weight_decay: float = 0.0
    warmup: float = 0.0
    crop_scale: tuple[float, float] = (0.08, 1.0)
    patch_size: int = 4
    mask_ratio: float = 0.25
    mask_pattern: str = "center"
    reconstruction_weight: float = 0.999
    adversarial_weight: float = 0.001
    decoder_width: int = 256
    discriminator_width: int = 64
    discriminator_rate: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._range_of_shares("crop_scale")
        self._share("mask_ratio")
        self._one_of(PATTERNS, "mask_pattern")
        self._at_least(0, "reconstruction_weight", "adversarial_weight")
        self._at_least(2, "batch_size")
        self._at_least(1, "patch_size", "decoder_width", "discriminator_width")
        self._positive("discriminator_rate")

    def build(self) -> Inpainting:
        method = Inpainting(
            create_encoder(self.encoder, self.image_size),
            View(self.image_size, scale=self.crop_scale),
            patch_size=self.patch_size,
            mask_ratio=self.mask_ratio,
            mask_pattern=self.mask_pattern,
            reconstruction_weight=self.reconstruction_weight,
            adversarial_weight=self.adversarial_weight,
            decoder_width=self.decoder_width,
            discriminator_width=self.discriminator_width,
            discriminator_rate=self.discriminator_rate,
        )
        return with_global_batch_norm(method)


PRESETS = {
    "tiny": InpaintingSettings(
        encoder="resnet_2stage_32px",
        image_size=32,
        epochs=18,
        learning_rate=3e-3,
        betas=(0.9, 0.99),
        weight_decay=0.05,
        warmup=0.05,
        crop_scale=(0.5, 1.0),
        mask_pattern="block",
        decoder_width=64,
        discriminator_width=16,
    ),
    "paper": InpaintingSettings(),
}
