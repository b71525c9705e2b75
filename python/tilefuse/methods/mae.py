"""MAE (He et al., 2022): encode the visible patches alone, and let a light decoder paint the hidden ones."""

import torch
from torch import Tensor, nn

from tilefuse import embed_visible, masked_mse, random_masking, scatter_tokens
from tilefuse.encoders import VisionTransformer, position_table, transformer
from tilefuse.methods.base import Batch, Method


class MAE(Method):
    """Trains on batches of `(images,)`. `ratio` and `pattern` are those of `tilefuse.random_masking`."""

    def __init__(
        self,
        encoder: VisionTransformer,
        *,
        decoder_width: int,
        decoder_depth: int,
        ratio: float = 0.75,
        pattern: str = "random",
        norm_pix: bool = False,
    ) -> None:
        super().__init__()
        self.encoder, self.ratio, self.pattern, self.norm_pix = encoder, ratio, pattern, norm_pix
        self.to_decoder = nn.Linear(encoder.width, decoder_width)
        self.mask_token = nn.Parameter(torch.zeros(decoder_width))
        self.position = position_table(encoder.grid, decoder_width)
        self.decoder = transformer(decoder_width, decoder_depth)
        self.to_pixels = nn.Linear(decoder_width, encoder.patch_size**2 * encoder.patches.in_channels)

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        (images,) = batch
        grid, device = self.encoder.grid, images.device
        keep, mask = random_masking(
            len(images), grid, self.ratio, pattern=self.pattern, generator=generator, device=device
        )
        return images, keep, mask

    def predict(self, images: Tensor, keep: Tensor) -> Tensor:
        """Every patch's pixels (B, L, P*P*C), from the patches `keep` (B, K)."""
        encoder = self.encoder
        visible = embed_visible(images, encoder.patches.weight, encoder.patches.bias, keep, encoder.position)
        visible = self.to_decoder(encoder.blocks(visible))
        tokens = scatter_tokens(visible, keep, self.mask_token, len(self.position), self.position)
        return self.to_pixels(self.decoder(tokens))

    def forward(self, images: Tensor, keep: Tensor, mask: Tensor) -> Tensor:
        pixels = self.predict(images, keep)
        return masked_mse(pixels, images, mask, patch_size=self.encoder.patch_size, norm_pix=self.norm_pix)
