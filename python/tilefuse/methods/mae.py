"""MAE: the masked autoencoder."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from timm.layers import LayerNorm, PatchEmbed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from tilefuse import embed_visible, masked_mse, random_masking, scatter_tokens
from tilefuse.encoders.cpu_autocast import avoid_slow_kernels
from tilefuse.encoders.creation import is_vit
from tilefuse.encoders.inference import normalization
from tilefuse.encoders.tokens import fix_positions, position_table
from tilefuse.methods.base import Batch, Method
from tilefuse.methods.common import augment_batch
from tilefuse.methods.settings import Settings
from tilefuse.pictures.grid import center_crops, eval_no_grad
from tilefuse.pictures.reconstruction import reconstructions
from tilefuse.reference.random_masking import PATTERNS
from tilefuse.views import Augmentation, View


class DecoderBlock(Block):
    """timm's block, which can compute its output for the last tokens alone."""

    def forward(self, x: Tensor, last: int | None = None) -> Tensor:
        """(B, N, D) -> (B, `last` or N, D). All N tokens are keys and values."""
        if last is None:
            return super().forward(x)
        normed, qkv, width = self.norm1(x), self.attn.qkv, x.shape[2]
        queries = F.linear(normed[:, -last:], qkv.weight[:width], qkv.bias[:width])
        keys, values = F.linear(normed, qkv.weight[width:], qkv.bias[width:]).chunk(2, dim=2)
        q, k, v = (y.unflatten(2, (self.attn.num_heads, -1)).transpose(1, 2) for y in (queries, keys, values))
        if x.is_cpu and torch.is_autocast_enabled("cpu"):  # see `avoid_slow_kernels`
            attended = ((q * self.attn.scale) @ k.mT).softmax(-1) @ v
        else:
            attended = F.scaled_dot_product_attention(q, k, v)
        x = x[:, -last:] + self.attn.proj(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class MAE(Method):
    """MAE: the encoder sees only the visible patches, and a light decoder reconstructs the masked ones.

    He et al., 2022, "Masked Autoencoders Are Scalable Vision Learners".

    Args:
        encoder: A timm `VisionTransformer`. Its position embeddings are replaced by fixed sine-cosine ones.
        augment: The augmentation. With None, the batch's images are used as they are.
        decoder_width: The decoder's dimension, a multiple of 4 and of `decoder_heads`.
        decoder_depth: The number of decoder blocks.
        decoder_heads: The number of attention heads in a decoder block.
        mask_ratio: The fraction of patches that are masked.
        mask_pattern: "random", "block" or "grid", as in `tilefuse.random_masking`.
        norm_pix: Whether each target patch is normalised by its own mean and standard deviation.
        keep_positions: Freeze the encoder's own position embeddings instead, as trained weights need.
        xavier_decoder: The decoder starts with Xavier weights and zero biases, unlike PyTorch's layers.
        encoder_mask_tokens: The encoder sees every position, with a mask token for a masked patch.

    Example:
        >>> import torch
        >>> from tilefuse.encoders import create_encoder
        >>> from tilefuse.methods import MAE
        >>> method = MAE(create_encoder("vit_32px", 32), decoder_width=32, decoder_depth=1, decoder_heads=2)
        >>> images, keep, mask = method.views((torch.randn(4, 3, 32, 32),), torch.Generator())
        >>> keep.shape, method.predict(images, keep).shape  # 16 of 64 patches of 4×4×3 are visible
        (torch.Size([4, 16]), torch.Size([4, 64, 48]))
        >>> method(images, keep, mask).shape
        torch.Size([])
    """

    encoder_mask_tokens = False  # for a method that was pickled without it

    def __init__(
        self,
        encoder: Any,
        augment: Augmentation | None = None,
        *,
        decoder_width: int = 512,
        decoder_depth: int = 8,
        decoder_heads: int = 16,
        mask_ratio: float = 0.75,
        mask_pattern: str = "random",
        norm_pix: bool = False,
        keep_positions: bool = False,
        xavier_decoder: bool = False,
        encoder_mask_tokens: bool = False,
    ) -> None:
        super().__init__()
        if not _is_plain_vit(encoder):
            raise ValueError(_WRONG_ENCODER)
        if decoder_width % 4 or decoder_width % decoder_heads:
            raise ValueError(
                f"decoder_width must divide by 4 and by decoder_heads, {decoder_heads}; got {decoder_width}"
            )
        self.grid, self.patch_size = encoder.patch_embed.grid_size, encoder.patch_embed.patch_size[0]
        self._check_ratio(mask_ratio)
        if keep_positions:
            encoder.pos_embed.requires_grad_(False)
        else:
            fix_positions(encoder)
        for pooling in (encoder.fc_norm, encoder.attn_pool):  # the loss does not reach them
            if pooling is not None:
                pooling.requires_grad_(False)
        self.encoder, self.augment = encoder, augment
        self.mask_ratio, self.mask_pattern, self.norm_pix = mask_ratio, mask_pattern, norm_pix

        self.to_decoder = nn.Linear(encoder.num_features, decoder_width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(decoder_width))
        self.position = nn.Parameter(position_table(self.grid, decoder_width), requires_grad=False)
        self.decoder = nn.Sequential(
            *[DecoderBlock(decoder_width, decoder_heads, qkv_bias=True) for _ in range(decoder_depth)],
            LayerNorm(decoder_width),
        )
        avoid_slow_kernels(self.decoder)
        self.to_pixels = nn.Linear(decoder_width, self.patch_size**2 * encoder.in_chans)
        for layer in (self.to_decoder, *self.decoder.modules(), self.to_pixels):
            if xavier_decoder and isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)
        self.encoder_mask_tokens = encoder_mask_tokens
        if encoder_mask_tokens:  # it takes the place of the decoder's
            self.mask_token = nn.Parameter(0.02 * torch.randn(encoder.num_features))

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        """Returns images (B, C, H, W), the visible patches' indices (B, K), and the mask (B, L)."""
        images = batch[0] if self.augment is None else augment_batch(self.augment, batch, generator)
        return images, *self._masks(images, self.mask_ratio, generator)

    def encode(self, images: Tensor, keep: Tensor) -> Tensor:
        """Encodes the patches with indices `keep` (B, K). Class and register tokens come first."""
        vit, embedding = self.encoder, self.encoder.patch_embed.proj
        position = vit.pos_embed[0, -len(self.position) :]
        if self.encoder_mask_tokens:
            visible = embed_visible(images, embedding.weight, embedding.bias, keep)
            visible = scatter_tokens(visible, keep, self.mask_token, len(position), position)
        else:
            visible = embed_visible(images, embedding.weight, embedding.bias, keep, position)
        prefix_tokens = [
            x.expand(len(images), -1, -1) for x in (vit.cls_token, vit.reg_token) if x is not None
        ]
        if prefix_tokens and not vit.no_embed_class:
            prefix_tokens = [torch.cat(prefix_tokens, dim=1) + vit.pos_embed[:, : vit.num_prefix_tokens]]
        return vit.norm(vit.blocks(vit.norm_pre(torch.cat([*prefix_tokens, visible], dim=1))))

    def predict(self, images: Tensor, keep: Tensor) -> Tensor:
        """Predicts every patch's pixels (B, L, P*P*C) from the patches with indices `keep` (B, K)."""
        prefix = self.encoder.num_prefix_tokens
        prefix_tokens, visible = self.to_decoder(self.encode(images, keep)).tensor_split([prefix], dim=1)
        if self.encoder_mask_tokens:
            patches = visible + self.position
        else:
            patches = scatter_tokens(visible, keep, self.mask_token, len(self.position), self.position)
        return self.to_pixels(self.decoder(torch.cat([prefix_tokens, patches], dim=1))[:, prefix:])

    def forward(self, images: Tensor, keep: Tensor, mask: Tensor, masked_only: bool = False) -> Tensor:
        """Returns the mean squared error over the masked patches.

        With `masked_only`, the last decoder block and the head skip the visible patches. The loss is the
        same, provided that `mask` marks exactly the patches that are not in `keep`.
        """
        masked_only = masked_only and not self.encoder_mask_tokens
        pixels = self._predict_masked(images, keep, mask) if masked_only else self.predict(images, keep)
        return masked_mse(pixels, images, mask, patch_size=self.patch_size, norm_pix=self.norm_pix)

    def backward(
        self, replica: Callable[..., Tensor], views: Batch, scaler: "torch.amp.GradScaler | None"
    ) -> Tensor:
        # A subclass, or a method that was unpickled, may have other masks or another decoder.
        if type(self) is MAE and len(self.decoder) > 1 and type(self.decoder[-2]) is DecoderBlock:
            return super().backward(functools.partial(replica, masked_only=True), views, scaler)
        return super().backward(replica, views, scaler)

    def graph_key(self) -> Hashable | None:
        return self.norm_pix

    def _predict_masked(self, images: Tensor, keep: Tensor, mask: Tensor) -> Tensor:
        """`predict`, with zeros for the visible patches."""
        masked = mask.byte().argsort(dim=1, stable=True)[:, keep.shape[1] :]  # (B, M)
        prefix = self.encoder.num_prefix_tokens
        prefix_tokens, visible = self.to_decoder(self.encode(images, keep)).tensor_split([prefix], dim=1)
        # Attention ignores the order of the tokens, so the masked ones can come last.
        visible, hidden = visible + self.position[keep], self.mask_token + self.position[masked]
        tokens = torch.cat([prefix_tokens, visible, hidden], dim=1)
        *blocks, last_block, norm = self.decoder
        for block in blocks:
            tokens = block(tokens)
        pixels = self.to_pixels(norm(last_block(tokens, masked.shape[1])))
        return scatter_tokens(pixels, masked, pixels.new_zeros(pixels.shape[2]), len(self.position))

    @torch.no_grad()
    def pictures(
        self, batch: Batch, generator: torch.Generator, mask_ratio: float | None = None
    ) -> dict[str, Figure]:
        """Draws masked images and their reconstructions. `mask_ratio` overrides the training ratio."""
        ratio = self.mask_ratio if mask_ratio is None else mask_ratio
        self._check_ratio(ratio)
        images = center_crops(batch, self.encoder)
        keep, mask = self._masks(images, ratio, generator)
        with eval_no_grad(self):
            prediction = self.predict(images, keep)
        figure = reconstructions(images, prediction, mask, self.patch_size, self.norm_pix, self.encoder)
        return {"reconstructions": figure}

    def _masks(self, images: Tensor, ratio: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        return random_masking(
            len(images),
            self.grid,
            ratio,
            pattern=self.mask_pattern,
            generator=generator,
            device=images.device,
        )

    def _check_ratio(self, ratio: float) -> None:
        patches = self.grid[0] * self.grid[1]
        if not 0 < ratio < 1 or not 0 < int(patches * (1 - ratio)) < patches:
            raise ValueError(f"mask_ratio must hide some of the {patches} patches and keep some; got {ratio}")


_WRONG_ENCODER = "mae needs a ViT that embeds each patch alone, such as vit_32px or vit_base_patch16_224"


def _is_plain_vit(encoder: Any) -> bool:
    return (
        type(encoder) is VisionTransformer
        and type(encoder.patch_embed) is PatchEmbed
        and isinstance(encoder.patch_embed.norm, nn.Identity)
        and encoder.pos_embed is not None
    )


@dataclass(frozen=True, kw_only=True)
class MAESettings(Settings):
    """Hyperparameters of MAE, in addition to those of `Settings`.

    Attributes:
        crop_scale: The range of a crop's area, as a fraction of the image's.
        mask_ratio: The fraction of patches that are masked. At least one patch must stay visible.
        mask_pattern: "random", "block" or "grid", as in `tilefuse.random_masking`.
        norm_pix: Whether each target patch is normalised by its own mean and standard deviation.
        decoder_width: The decoder's dimension, a multiple of 4 and of `decoder_heads`.
        decoder_depth: The number of decoder blocks.
        decoder_heads: The number of attention heads in a decoder block.
        xavier_init: Whether the decoder starts with Xavier weights and zero biases, and a new encoder's class
            token with a deviation of 0.02.
        encoder_mask_tokens: Whether the encoder sees mask tokens too, as in the paper's ablation.

    Example:
        >>> from tilefuse.methods import settings_for
        >>> settings = settings_for("mae", "paper", mask_ratio=0.6)
        >>> settings.encoder, settings.mask_ratio
        ('vit_large_patch16_224', 0.6)
    """

    encoder: str = "vit_large_patch16_224"
    batch_size: int = 4096
    epochs: int = 800
    learning_rate: float = 2.4e-3
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = 0.05
    warmup: float = 0.05
    crop_scale: tuple[float, float] = (0.2, 1.0)
    mask_ratio: float = 0.75
    mask_pattern: str = "random"
    norm_pix: bool = True
    decoder_width: int = 512
    decoder_depth: int = 8
    decoder_heads: int = 16
    xavier_init: bool = False
    encoder_mask_tokens: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_fraction_range("crop_scale")
        self._check_fraction("mask_ratio")
        self._check_choice(PATTERNS, "mask_pattern")
        self._check_at_least(1, "decoder_width", "decoder_depth", "decoder_heads")

    def build(self) -> MAE:
        if self.init is None and not is_vit(self.encoder):
            raise ValueError(f"{_WRONG_ENCODER}; got {self.encoder!r}")
        # No loss trains the class token directly, so a new encoder averages the patch tokens.
        encoder = self._encoder(weight_init="jax", global_pool="avg", fc_norm=False)  # Xavier init
        if self.xavier_init and self.init is None and encoder.cls_token is not None:
            nn.init.normal_(encoder.cls_token, std=0.02)
        return MAE(
            encoder,
            View(self.image_size, scale=self.crop_scale, interpolation="bicubic", **normalization(encoder)),
            decoder_width=self.decoder_width,
            decoder_depth=self.decoder_depth,
            decoder_heads=self.decoder_heads,
            mask_ratio=self.mask_ratio,
            mask_pattern=self.mask_pattern,
            norm_pix=self.norm_pix,
            keep_positions=self.init is not None,
            xavier_decoder=self.xavier_init,
            encoder_mask_tokens=self.encoder_mask_tokens,
        )


PRESETS = {
    "tiny": MAESettings(
        encoder="vit_32px",
        image_size=32,
        batch_size=64,
        epochs=60,
        learning_rate=2e-3,
        crop_scale=(0.6, 1.0),
        decoder_width=64,
        decoder_depth=1,
        decoder_heads=2,
    ),
    "base": MAESettings(
        encoder="vit_base_patch16_224", batch_size=128, epochs=100, learning_rate=3e-4, decoder_depth=4
    ),
    "paper": MAESettings(xavier_init=True, weight_decay_on="embeddings"),
}
