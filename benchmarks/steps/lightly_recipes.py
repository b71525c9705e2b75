"""Each method as lightly's examples write it: its transform, its heads and its loss.

A recipe takes its encoder, and all hyperparameters, from our own method `ours`. It is a Method, so that
the same loop and optimizer drive both. Its batch is the list of views that lightly's transform makes.
"""

import copy

import torch.nn.functional as F
from lightly import loss, transforms
from lightly.models import modules, utils
from torch import nn

from tilefuse.methods.base import Method


def transform_like(name, ours):
    """lightly's transform for a method, with the same parameters as our views."""
    if name == "mae":
        return transforms.MAETransform(ours.augment.size, min_scale=ours.augment.scale[0])
    if name == "dino":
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
    transform = transforms.SimCLRTransform if name == "simclr" else transforms.MoCoV2Transform
    return transform(view.size, min_scale=view.scale[0], gaussian_blur=view.blur, **_colors(view))


def _colors(view):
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


def _frozen_copy(network):
    frozen = copy.deepcopy(network)
    utils.deactivate_requires_grad(frozen)
    return frozen


class SimCLR(Method):
    def __init__(self, ours, settings):
        super().__init__()
        width = ours.encoder.num_features
        head = modules.SimCLRProjectionHead(width, width, settings.projection_width)
        self.network = nn.Sequential(ours.encoder, head)
        self.criterion = loss.NTXentLoss(settings.temperature)

    def forward(self, first, second):
        return self.criterion(self.network(first), self.network(second))


class MoCo(Method):
    """As in the example, BatchNorm sees the whole batch. That is cheaper than our split BatchNorm."""

    def __init__(self, ours, settings):
        super().__init__()
        width, self.momentum = ours.encoder.num_features, settings.key_momentum
        head = modules.MoCoProjectionHead(width, width, settings.projection_width)
        self.network = nn.Sequential(ours.encoder, head)
        self.key_network = _frozen_copy(self.network)
        queue = settings.queue_size, settings.projection_width
        self.criterion = loss.NTXentLoss(settings.temperature, memory_bank_size=queue)

    def forward(self, query_views, key_views):
        return self.criterion(self.network(query_views), self.key_network(key_views))

    def after_step(self):
        utils.update_momentum(self.network, self.key_network, self.momentum)


class DINO(Method):
    def __init__(self, ours, settings):
        super().__init__()
        sizes = settings.hidden_width, settings.projection_width, settings.prototypes

        def with_head(encoder):
            head = modules.DINOProjectionHead(encoder.num_features, *sizes, settings.head_batch_norm)
            return nn.Sequential(encoder, head)

        self.student, self.teacher = with_head(ours.encoder), with_head(ours.average)
        utils.deactivate_requires_grad(self.teacher)
        self.settings = settings
        self.criterion = loss.DINOLoss(settings.prototypes, student_temp=settings.student_temperature)

    def forward(self, *crops):
        teacher, student = [self.teacher(x) for x in crops[:2]], [self.student(x) for x in crops]
        return self.criterion(teacher, student, teacher_temp=self.settings.teacher_temperature)

    def after_step(self):
        utils.update_momentum(self.student, self.teacher, self.settings.teacher_momentum)


class MAE(Method):
    def __init__(self, ours, settings):
        super().__init__()
        vit, width = ours.encoder, settings.decoder_width
        self.settings, self.patch_size = settings, ours.patch_size
        self.encoder = modules.MaskedVisionTransformerTIMM(vit, weight_initialization="skip")
        self.to_decoder = nn.Linear(vit.embed_dim, width)
        self.decoder = modules.MaskedVisionTransformerDecoderTIMM(
            vit.patch_embed.num_patches, width, settings.decoder_depth, ours.decoder[0].attn.num_heads
        )
        self.to_pixels = nn.Linear(width, 3 * self.patch_size**2)

    def forward(self, images):
        size = len(images), self.encoder.sequence_length
        keep, masked = utils.random_token_mask(size, self.settings.mask_ratio)
        visible = self.to_decoder(self.encoder.encode(images, idx_keep=keep))
        tokens = utils.set_at_index(visible.new_zeros(*size, visible.shape[2]), keep, visible)
        prediction = self.to_pixels(utils.get_at_index(self.decoder(tokens, idx_mask=masked), masked))
        target = utils.get_at_index(utils.patchify(images, self.patch_size), masked - 1)  # no class token
        return F.mse_loss(prediction, utils.normalize_mean_var(target) if self.settings.norm_pix else target)


RECIPES = {"simclr": SimCLR, "moco": MoCo, "dino": DINO, "mae": MAE}
