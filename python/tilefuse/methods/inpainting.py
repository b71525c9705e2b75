"""Context encoders: inpainting with a reconstruction loss and an adversarial loss."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

from tilefuse import masked_mse, random_masking
from tilefuse.methods.base import Batch
from tilefuse.methods.common import augment_batch, with_sync_batch_norm
from tilefuse.methods.decoder import decoder, feature_map_size
from tilefuse.methods.discriminator import Discriminator
from tilefuse.methods.pretext import Pretext
from tilefuse.methods.settings import Settings
from tilefuse.pictures.grid import center_crops, denormalize, eval_no_grad, image_grid
from tilefuse.pictures.reconstruction import unpatchify
from tilefuse.utils.checks import check_choice
from tilefuse.views import View

PATTERNS = ("center", "block", "random")

_MAX_CHANNELWISE_WEIGHTS = 2**26


class Inpainting(Pretext):
    """Context encoder: fills a hole in the image, with an L2 loss and an adversarial loss.

    Pathak et al., 2016, "Context Encoders: Feature Learning by Inpainting".

    The hole consists of whole patches, set to the mean colour. The value of the returned loss is the
    generator's, but its backward pass also gives the discriminator its gradients.

    Args:
        encoder: A convnet from `create_encoder`.
        view: The augmentation.
        patch_size: The side of a patch, in pixels. It must divide the view's size.
        mask_ratio: The fraction of patches in the hole.
        mask_pattern: "center" for a central square, "block" for a random rectangle, or "random" patches.
        reconstruction_weight: The weight of the L2 loss.
        adversarial_weight: The weight of the adversarial loss. At 0 there is no discriminator.
        decoder_width: The number of channels in the decoder.
        discriminator_width: The number of channels in the discriminator's first layer.
        discriminator_rate: The discriminator's learning rate relative to the generator's, under AdamW.

    Example:
        >>> import torch
        >>> from tilefuse.methods import settings_for
        >>> method = settings_for("inpainting", "tiny").build()
        >>> pixels = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
        >>> images, mask = method.views((pixels,), torch.Generator())
        >>> mask.shape, method.predict(images, mask).shape
        (torch.Size([4, 64]), torch.Size([4, 64, 48]))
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

        # `spread` is the paper's channel-wise fully connected layer: a (side², side²) matrix per channel.
        side, width = feature_map_size(encoder), encoder.num_features
        if width * side**4 > _MAX_CHANNELWISE_WEIGHTS:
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
        """Returns the unmasked images (B, 3, H, W), and masks (B, L) that are true in the hole."""
        images = augment_batch(self.view, batch, generator)
        return images, self._masks(images, generator)

    def predict(self, images: Tensor, mask: Tensor) -> Tensor:
        """Predicts every patch's pixels (B, L, P*P*3) from the patches outside the hole."""
        maps = self.encoder.forward_features(images.masked_fill(self.holes(mask), 0))
        mixed = torch.einsum("bcp,cpq->bcq", maps.flatten(2), self.spread).reshape(maps.shape)
        return self.decoder(mixed.contiguous(memory_format=torch.channels_last)).flatten(2).mT

    def holes(self, mask: Tensor) -> Tensor:
        """Expands a patch mask (B, L) to pixels, (B, 1, H, W)."""
        return unpatchify(mask[..., None].expand(-1, -1, self.patch_size**2), self.patch_size, self.view.size)

    def forward(self, images: Tensor, mask: Tensor) -> Tensor:
        pixels = self.predict(images, mask)
        error = masked_mse(pixels, images, mask, patch_size=self.patch_size)
        self.figures = {"squared_error": error.detach()}
        loss = self.reconstruction_weight * error
        if self.discriminator is None:
            return loss
        # The discriminator sees only the hole. Given the context too, it would just detect the seam.
        holes = self.holes(mask)
        real, predicted = images * holes, unpatchify(pixels, self.patch_size, self.view.size) * holes
        generator_loss, discriminator_loss = self.discriminator.losses(real, predicted)
        self.figures |= {
            "adversarial_loss": generator_loss.detach(),
            "discriminator_loss": discriminator_loss.detach(),
        }
        # x - x.detach() adds the gradient of x without changing the loss's value.
        return (
            loss
            + self.adversarial_weight * generator_loss
            + (discriminator_loss - discriminator_loss.detach())
        )

    def pictures(self, batch: Batch, generator: torch.Generator) -> dict[str, Figure]:
        images = center_crops(batch, self.encoder)
        mask = self._masks(images, generator)
        with eval_no_grad(self):
            pixels = self.predict(images, mask)
        original, holes = denormalize(images), self.holes(mask)
        predicted = denormalize(unpatchify(pixels, self.patch_size, self.view.size)).where(holes, original)
        columns = {"masked": original.masked_fill(holes, 0.5), "filled": predicted, "original": original}
        return {"inpainting": image_grid("Holes, as the network fills them", columns)}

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
    """Hyperparameters of inpainting, in addition to those of `Settings`.

    Attributes:
        crop_scale: The range of a crop's area, as a fraction of the image's.
        patch_size: The side of the patches that make up the hole, in pixels. It must divide `image_size`.
        mask_ratio: The fraction of patches in the hole.
        mask_pattern: "center" for a central square, "block" for a random rectangle, or "random" patches.
        reconstruction_weight: The weight of the L2 loss.
        adversarial_weight: The weight of the adversarial loss. At 0 there is no discriminator.
        decoder_width: The number of channels in the decoder.
        discriminator_width: The number of channels in the discriminator's first layer.
        discriminator_rate: The discriminator's learning rate as a fraction of `learning_rate`, under AdamW.

    Example:
        >>> from tilefuse.methods import settings_for
        >>> settings = settings_for("inpainting", "paper", adversarial_weight=0)
        >>> settings.mask_pattern, settings.adversarial_weight
        ('center', 0.0)
    """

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
        self._check_fraction_range("crop_scale")
        self._check_fraction("mask_ratio")
        self._check_choice(PATTERNS, "mask_pattern")
        self._check_at_least(0, "reconstruction_weight", "adversarial_weight")
        self._check_at_least(2, "batch_size")
        self._check_at_least(1, "patch_size", "decoder_width", "discriminator_width")
        self._check_positive("discriminator_rate")

    def build(self) -> Inpainting:
        method = Inpainting(
            self._pretext_encoder(),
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
        return with_sync_batch_norm(method)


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
    "paper": InpaintingSettings(lr_schedule="constant"),
}
