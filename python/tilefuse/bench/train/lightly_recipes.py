"""Each method from lightly's parts: its transform, its heads and its loss.

The encoder is timm's, and every size and strength is read from our own method. Unlike in lightly's examples,
views of one size share a call of the encoder, which is faster.
"""

import copy
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from lightly import loss, transforms
from lightly.models import modules, utils
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

from tilefuse.methods import Settings
from tilefuse.training.data import DECODE_SCALE

Transform = Callable[[Image.Image], list[Tensor]]


class Model(nn.Module):
    """`forward` takes a batch (B, 3, H, W) of each view, and returns the loss."""

    def update_teacher(self) -> None:
        pass


class SimCLR(Model):
    def __init__(self, encoder: Any, settings: Any) -> None:
        super().__init__()
        head = modules.SimCLRProjectionHead(
            encoder.num_features, encoder.num_features, settings.projection_width
        )
        self.network, self.criterion = nn.Sequential(encoder, head), loss.NTXentLoss(settings.temperature)

    def forward(self, *views: Tensor) -> Tensor:
        return self.criterion(*self.network(torch.cat(views)).chunk(2))


class DINO(Model):
    def __init__(self, encoder: Any, settings: Any) -> None:
        super().__init__()
        sizes = encoder.num_features, settings.hidden_width, settings.projection_width, settings.prototypes
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*weight_norm", FutureWarning)
            head, teacher_head = (
                modules.DINOProjectionHead(*sizes, settings.head_batch_norm) for _ in range(2)
            )
        self.student = nn.Sequential(encoder, head)
        self.teacher = nn.Sequential(copy.deepcopy(encoder), teacher_head).requires_grad_(False)
        for module in self.teacher.modules():
            if isinstance(module, timm.layers.DropPath):
                module.drop_prob = 0.0
        self.criterion = loss.DINOLoss(settings.prototypes, student_temp=settings.student_temperature)
        self.temperature, self.momentum = settings.teacher_temperature, settings.teacher_momentum

    def forward(self, *crops: Tensor) -> Tensor:
        encoder, head = self.student
        global_crops, local_crops = torch.cat(crops[:2]), torch.cat(crops[2:])
        teacher = self.teacher(global_crops).chunk(2)
        student = head(torch.cat([encoder(global_crops), encoder(local_crops)])).chunk(len(crops))
        return self.criterion(teacher, student, teacher_temp=self.temperature)

    def update_teacher(self) -> None:
        utils.update_momentum(self.student, self.teacher, self.momentum)


class MAE(Model):
    def __init__(self, encoder: Any, settings: Any) -> None:
        super().__init__()
        width, self.patch_size = settings.decoder_width, encoder.patch_embed.patch_size[0]
        self.mask_ratio, self.norm_pix = settings.mask_ratio, settings.norm_pix
        self.encoder = modules.MaskedVisionTransformerTIMM(encoder, weight_initialization="skip")
        self.to_decoder = nn.Linear(encoder.embed_dim, width)
        self.decoder = modules.MaskedVisionTransformerDecoderTIMM(
            encoder.patch_embed.num_patches, width, settings.decoder_depth, settings.decoder_heads
        )
        self.to_pixels = nn.Linear(width, 3 * self.patch_size**2)

    def forward(self, images: Tensor) -> Tensor:
        size = len(images), self.encoder.sequence_length
        keep, masked = utils.random_token_mask(size, self.mask_ratio, device=images.device)
        visible = self.to_decoder(self.encoder.encode(images, idx_keep=keep))
        tokens = utils.set_at_index(visible.new_zeros(*size, visible.shape[2]), keep, visible)
        prediction = self.to_pixels(utils.get_at_index(self.decoder(tokens, idx_mask=masked), masked))
        target = utils.get_at_index(utils.patchify(images, self.patch_size), masked - 1)  # no class token
        return F.mse_loss(prediction, utils.normalize_mean_var(target) if self.norm_pix else target)


def build(method: str, settings: Settings) -> tuple[Model, Transform]:
    ours: Any = settings.build()
    architecture = ours.encoder.pretrained_cfg["architecture"]
    encoder = timm.create_model(architecture, **timm.models.get_model_args(ours.encoder))
    model = {"simclr": SimCLR, "dino": DINO, "mae": MAE}[method](
        encoder.to(memory_format=torch.channels_last), settings
    )
    return model, _transform_like(method, ours)


def _transform_like(method: str, ours: Any) -> Transform:
    if method == "dino":
        views = first, second, local = ours.first_view, ours.second_view, ours.local_view
        return transforms.DINOTransform(
            global_crop_size=first.size,
            global_crop_scale=first.scale,
            local_crop_size=local.size,
            local_crop_scale=local.scale,
            n_local_views=ours.settings.local_crops,
            gaussian_blur=tuple(view.blur for view in views),
            solarization_prob=second.solarize,
            **_colors(first),
        )
    view = ours.augment
    if method == "mae":
        return transforms.MAETransform(view.size, min_scale=view.scale[0])
    return transforms.SimCLRTransform(
        view.size, min_scale=view.scale[0], gaussian_blur=view.blur, **_colors(view)
    )


def _colors(view: Any) -> dict[str, float]:
    strength = 0.5  # DINOTransform's second view has this one, whatever it is given
    return {
        "cj_prob": view.jitter,
        "cj_strength": strength,
        "cj_bright": view.brightness / strength,
        "cj_contrast": view.contrast / strength,
        "cj_sat": view.saturation / strength,
        "cj_hue": view.hue / strength,
        "random_gray_scale": view.grey,
    }


class _Photos(Dataset[list[Tensor]]):
    def __init__(self, folder: Path, transform: Transform, side: int) -> None:
        self.paths, self.transform, self.side = sorted(folder.iterdir()), transform, side

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> list[Tensor]:
        with Image.open(self.paths[index]) as image:
            image.draft("RGB", (self.side, self.side))  # a large file is decoded at a reduced scale, as by us
            return self.transform(image.convert("RGB"))


def data_loader(
    folder: Path, transform: Transform, settings: Settings, workers: int, pin_memory: bool
) -> DataLoader[list[Tensor]]:
    """One endless epoch, so that the workers never pause."""
    photos = _Photos(folder, transform, round(DECODE_SCALE * settings.image_size))
    sampler = RandomSampler(photos, num_samples=10**9)
    return DataLoader(
        photos, settings.batch_size, sampler=sampler, num_workers=workers, pin_memory=pin_memory
    )
