"""Gives transformers' ViT-MAE, CLIP and SigLIP models the fused ops.

`patch` changes a module's class to a subclass of the same name. Unlike a replaced method, that survives
`copy.deepcopy`, pickling and DataParallel, and `save_pretrained` writes the same architecture.
"""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.nn.clip_loss import ClipLoss
from tilefuse.ops.embed_visible import embed_visible
from tilefuse.ops.masked_mse import masked_mse
from tilefuse.ops.scatter_tokens import scatter_tokens
from tilefuse.ops.siglip_loss import siglip_loss
from tilefuse.utils.extras import train_extra

with train_extra():
    from transformers.models.clip import modeling_clip as clip
    from transformers.models.siglip import modeling_siglip as siglip
    from transformers.models.vit_mae import modeling_vit_mae as mae
    from transformers.utils import can_return_tuple

__all__ = ["patch"]

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model) -> Model:
    """Makes a `ViTMAEForPreTraining`, `CLIPModel` or `SiglipModel` use the fused ops, in place.

    The loss, the gradients and the state_dict are as before. So are the outputs, with one exception: CLIP's
    and SigLIP's `logits_per_image` and `logits_per_text` are None, and left out of a tuple, in a call with
    `return_loss=True` while gradients are enabled. Evaluation under `torch.no_grad()` gets them as usual.

    Args:
        model: patch it before wrapping it, as DDP, PEFT and Accelerate do. Patching twice changes nothing.

    Returns:
        The same model.

    Raises:
        TypeError: for any other class, a subclass included.
        ValueError: if a wrapper has replaced the model's `forward`.

    Example:
        >>> import torch, transformers
        >>> from tilefuse.integrations.transformers import patch
        >>> config = transformers.ViTMAEConfig(image_size=32, num_hidden_layers=0)
        >>> config.decoder_num_hidden_layers = 0
        >>> model = patch(transformers.ViTMAEForPreTraining(config))
        >>> model(torch.rand(2, 3, 32, 32)).loss.backward()
    """
    models = ViTMAEForPreTraining, CLIPModel, SiglipModel
    if type(model) in models:
        return model
    if _FUSED.get(type(model)) not in models:
        names = ", ".join(x.__name__ for x in models)
        raise TypeError(
            f"patch takes transformers' {names}; got {type(model).__module__}.{type(model).__name__}"
        )
    if "forward" in vars(model):
        raise ValueError(
            f"this {type(model).__name__}'s forward has been replaced: patch it before wrapping it"
        )
    for module in model.modules():
        module.__class__ = _FUSED.get(type(module), type(module))
    return model


class _ImageTextModel:
    """CLIP's and SigLIP's forward pass. Trainer reads its signature to choose a data set's columns."""

    _output: Any

    @can_return_tuple
    def forward(
        self: Any,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        return_loss: bool | None = None,
        interpolate_pos_encoding: bool = False,
        **kwargs: Any,
    ) -> Any:
        image_inputs = {"pixel_values": pixel_values, "interpolate_pos_encoding": interpolate_pos_encoding}
        text_inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        kwargs["return_dict"] = True
        if not (return_loss and torch.is_grad_enabled()):
            original: Any = super()
            return original.forward(**image_inputs, **text_inputs, return_loss=return_loss, **kwargs)
        vision = self.get_image_features(**image_inputs, **kwargs)
        text = self.get_text_features(**text_inputs, **kwargs)
        images, texts = (x.pooler_output / x.pooler_output.norm(dim=-1, keepdim=True) for x in (vision, text))
        return self._output(
            loss=self._loss(images.to(texts.device), texts, self.logit_scale.exp().to(texts.device)),
            text_embeds=texts,
            image_embeds=images,
            text_model_output=text,
            vision_model_output=vision,
        )


class CLIPModel(_ImageTextModel, clip.CLIPModel):
    _output = clip.CLIPOutput

    def _loss(self, images: Tensor, texts: Tensor, scale: Tensor) -> Tensor:
        return ClipLoss()(images, texts, scale)


class SiglipModel(_ImageTextModel, siglip.SiglipModel):
    _output = siglip.SiglipOutput

    def _loss(self, images: Tensor, texts: Tensor, scale: Tensor) -> Tensor:
        return siglip_loss(texts, images, scale=scale, bias=self.logit_bias.to(texts.device), normalize=False)


class ViTMAEEmbeddings(mae.ViTMAEEmbeddings):
    def forward(
        self, pixel_values: Tensor, noise: Tensor | None = None, interpolate_pos_encoding: bool = False
    ) -> Any:
        conv, length = self.patch_embeddings.projection, self.patch_embeddings.num_patches
        if (
            interpolate_pos_encoding
            or type(conv) is not nn.Conv2d  # such as LoRA's
            or pixel_values.shape[1:] != (conv.in_channels, *self.image_size)
        ):
            return super().forward(pixel_values, noise, interpolate_pos_encoding)
        if noise is None:  # drawn as transformers draws it, so that a seed hides the same patches
            noise = torch.rand(len(pixel_values), length, device=pixel_values.device)
        order = noise.argsort(1).to(pixel_values.device)
        ids_restore, visible = order.argsort(1), int(length * (1 - self.config.mask_ratio))
        positions = self.position_embeddings[0]
        tokens = embed_visible(pixel_values, conv.weight, conv.bias, order[:, :visible], positions[1:])
        class_tokens = (self.cls_token + positions[0]).expand(len(tokens), -1, -1)
        mask = (ids_restore >= visible).to(torch.get_default_dtype())
        return torch.cat([class_tokens, tokens], 1), mask, ids_restore


class ViTMAEDecoder(mae.ViTMAEDecoder):
    def forward(
        self, hidden_states: Tensor, ids_restore: Tensor, interpolate_pos_encoding: bool = False
    ) -> Any:
        if interpolate_pos_encoding:
            return super().forward(hidden_states, ids_restore, interpolate_pos_encoding)
        visible = self.decoder_embed(hidden_states)
        patches = ids_restore.to(visible.device).argsort(1)[:, : visible.shape[1] - 1]
        keep = F.pad(patches + 1, (1, 0))  # the class token stays first
        positions = self.decoder_pos_embed[0]
        tokens = scatter_tokens(visible, keep, self.mask_token.flatten(), len(positions), positions)
        for layer in self.decoder_layers:
            tokens = layer(tokens)
        return mae.ViTMAEDecoderOutput(logits=self.decoder_pred(self.decoder_norm(tokens))[:, 1:])


class ViTMAEForPreTraining(mae.ViTMAEForPreTraining):
    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        noise: Tensor | None = None,
        interpolate_pos_encoding: bool | None = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        resized = {"interpolate_pos_encoding": interpolate_pos_encoding}
        encoded = self.vit(pixel_values, noise=noise, attention_mask=attention_mask, **resized, **kwargs)
        logits = self.decoder(encoded.last_hidden_state, encoded.ids_restore, **resized).logits
        options = {"patch_size": self.config.patch_size, "norm_pix": self.config.norm_pix_loss}
        return mae.ViTMAEForPreTrainingOutput(
            loss=masked_mse(
                logits, pixel_values.to(logits.device), encoded.mask.to(logits.device, torch.bool), **options
            ),
            logits=logits,
            mask=encoded.mask,
            ids_restore=encoded.ids_restore,
            hidden_states=encoded.hidden_states,
            attentions=encoded.attentions,
        )


_FUSED: dict[type, type] = {
    fused.__bases__[-1]: fused
    for fused in (CLIPModel, SiglipModel, ViTMAEForPreTraining, ViTMAEEmbeddings, ViTMAEDecoder)
}
