"""Gives a transformers vision model timm's interface. transformers takes seconds to import, so that waits."""

import contextlib
import inspect
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tilefuse.views import MEAN, STD

_FINAL_NORMS = ("layernorm", "norm", "post_layernorm")
_MAX_PREFIX_TOKENS = 16  # the class token and registers
_BILINEAR, _BICUBIC = 2, 3  # Pillow's numbers, which an image processor's `resample` uses


class HubEncoder(nn.Module):
    def __init__(self, model: Any, pretrained_cfg: dict[str, Any], bgr: bool = False) -> None:
        super().__init__()
        self.model: Any = model
        self.pretrained_cfg, self.bgr = pretrained_cfg, bgr

    def forward(self, images: Tensor) -> Tensor:
        return self._pooled(self._run(images), images)

    def features_and_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The pooled features (B, D), and each block's or stage's map (B, C, h, w)."""
        output, config = self._run(images, output_hidden_states=True), self.model.config
        states = output.get("reshaped_hidden_states") or output.hidden_states
        if states[0].ndim == 4:
            return self._pooled(output, images), list(states)
        rows, columns = self._grid(images)
        if not all(0 <= x.shape[1] - rows * columns <= _MAX_PREFIX_TOKENS for x in states):
            raise ValueError(f"the tokens of a {config.model_type} model are not one grid of patches")
        norm = next((getattr(self.model, x) for x in _FINAL_NORMS if hasattr(self.model, x)), nn.Identity())
        maps = [norm(x[:, -rows * columns :]).mT.unflatten(2, (rows, columns)) for x in states[1:]]
        return self._pooled(output, images), maps

    def forward_intermediates(
        self, images: Tensor, indices: list[int] | None = None, **_: Any
    ) -> list[Tensor]:
        _pooled, maps = self.features_and_maps(images)
        return maps if indices is None else [maps[index] for index in indices]

    @property
    def patch_size(self) -> int:
        return _side(getattr(self.model.config, "patch_size", None)) or 1

    def untrained(self, seed: int) -> "HubEncoder":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return HubEncoder(type(self.model)(self.model.config), self.pretrained_cfg, self.bgr)

    def save(self, folder: Path) -> None:
        with _quiet():
            self.model.save_pretrained(folder)
        config = self.pretrained_cfg
        side = config["input_size"][-1]
        processing = {
            "image_processor_type": "BitImageProcessor",  # resizes, crops the centre and normalises
            "size": {"shortest_edge": round(side / config["crop_pct"])},
            "crop_size": {"height": side, "width": side},
            "resample": _BILINEAR if config["interpolation"] == "bilinear" else _BICUBIC,
            "image_mean": config["mean"],
            "image_std": config["std"],
        }
        if self.bgr:
            processing |= {"image_processor_type": "MobileViTImageProcessor", "do_flip_channel_order": True}
        (folder / "preprocessor_config.json").write_text(json.dumps(processing, indent=2) + "\n")

    def _run(self, images: Tensor, **options: Any) -> Any:
        if "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters:
            options["interpolate_pos_encoding"] = True
        if self.model.config.model_type == "vit_mae":  # it shuffles patches by argsort(noise), and drops some
            self.model.config.mask_ratio = 0.0
            rows, columns = self._grid(images)
            options["noise"] = torch.arange(rows * columns, device=images.device).expand(len(images), -1)
        return self.model(pixel_values=images.flip(1) if self.bgr else images, **options)

    def _pooled(self, output: Any, images: Tensor) -> Tensor:
        """A pooler's dense layer is often missing from the weights, so the class token is used instead."""
        if output.get("pooler_output") is None or hasattr(getattr(self.model, "pooler", None), "dense"):
            last = output.last_hidden_state
            if last.ndim == 4:
                return last.mean((2, 3))
            rows, columns = self._grid(images)
            return last[:, 0] if last.shape[1] > rows * columns else last.mean(1)  # I-JEPA has no class token
        return output.pooler_output.flatten(1)

    def _grid(self, images: Tensor) -> tuple[int, int]:
        return images.shape[2] // self.patch_size, images.shape[3] // self.patch_size


def is_transformers_model(module: nn.Module) -> bool:
    return "transformers" in sys.modules and any(
        cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__
    )


def load_hub_encoder(name: str) -> nn.Module:
    """Loads a model by hub name or from a folder. Remote code is never run."""
    import transformers

    try:
        with _quiet():
            model, report = transformers.AutoModel.from_pretrained(
                name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
            )
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise ValueError("it needs code of its own, which tilefuse does not run") from error
        if isinstance(error, OSError) and not os.path.isdir(name):
            cause = "it is no folder here, and the Hugging Face hub did not give it"
            raise ValueError(f"{cause}. {error}") from error
        raise
    if missing := sorted(x for x in report["missing_keys"] if "pooler" not in x and "mask_token" not in x):
        raise ValueError(f"it lacks weights, such as {missing[0]}")
    return wrap_transformers_model(model)


def wrap_transformers_model(model: Any) -> nn.Module:
    """The image processor beside the model's weights gives its size and normalisation."""
    import transformers

    if hasattr(model, "timm_model"):
        return model.timm_model
    name = model.config.name_or_path
    model = getattr(model.base_model, "vision_model", model.base_model)  # CLIP's and SigLIP's
    if model.main_input_name != "pixel_values":
        raise ValueError(f"it is a {model.config.model_type} model, which takes no images")
    processing: dict[str, Any] = {}
    with contextlib.suppress(OSError):  # a model saved without its processor has no such file
        processing = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0] if name else {}
    resized = _side(processing.get("size")) or _side(getattr(model.config, "image_size", None)) or 224
    cropped = _side(processing.get("crop_size")) if processing.get("do_center_crop", True) else None
    side = cropped or resized
    config = {
        "input_size": (3, side, side),
        "crop_pct": processing.get("crop_pct") or min(side / resized, 1.0),
        "interpolation": "bilinear" if processing.get("resample") == _BILINEAR else "bicubic",
        "mean": tuple(processing.get("image_mean") or MEAN),
        "std": tuple(processing.get("image_std") or STD),
    }
    bgr = bool(processing.get("do_flip_channel_order"))  # MobileViT's, whose processor does not normalise
    if not processing.get("do_normalize", not bgr):
        config |= {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
    return HubEncoder(model, config, bgr)


def _side(size: Any) -> int | None:
    """transformers writes a size as a number, a pair or a dict."""
    if isinstance(size, dict):
        return size.get("shortest_edge") or size.get("height")
    return size[0] if isinstance(size, list | tuple) else size


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences transformers, which would warn about the unused heads' weights."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
