"""Wraps a transformers vision model in timm's `forward_intermediates` interface."""

import contextlib
import inspect
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn

from tilefuse.views import MEAN, STD

_FINAL_NORMS = ("layernorm", "norm", "post_layernorm")
_MAX_PREFIX_TOKENS = 16  # the class token and registers


class HubEncoder(nn.Module):
    def __init__(self, model: Any, pretrained_cfg: dict[str, Any]) -> None:
        super().__init__()
        self.model: Any = model
        self.pretrained_cfg = pretrained_cfg

    def forward(self, images: Tensor) -> list[Tensor]:
        """Each block's or stage's map (B, D, h, w)."""
        config, options = self.model.config, dict[str, Any](output_hidden_states=True)
        if "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters:
            options["interpolate_pos_encoding"] = True
        patch = _patch_size(config)
        rows, columns = images.shape[2] // patch, images.shape[3] // patch
        if config.model_type == "vit_mae":  # MAE shuffles patches by argsort(noise): keep them in order
            config.mask_ratio = 0.0
            options["noise"] = torch.arange(rows * columns).to(images).expand(len(images), -1)
        output = self.model(pixel_values=images, **options)
        states = output.get("reshaped_hidden_states") or output.hidden_states
        if states[0].ndim == 4:
            return list(states)
        if not all(0 <= x.shape[1] - rows * columns <= _MAX_PREFIX_TOKENS for x in states):
            raise ValueError(f"the tokens of a {config.model_type} model are not one grid of patches")
        norm = next((getattr(self.model, x) for x in _FINAL_NORMS if hasattr(self.model, x)), nn.Identity())
        return [norm(x[:, -rows * columns :]).mT.unflatten(2, (rows, columns)) for x in states[1:]]

    def forward_intermediates(
        self, images: Tensor, indices: list[int] | None = None, **_: Any
    ) -> list[Tensor]:
        maps = self(images)
        return maps if indices is None else [maps[index] for index in indices]

    def untrained(self, seed: int) -> "HubEncoder":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return HubEncoder(type(self.model)(self.model.config), self.pretrained_cfg)


def load_hub_encoder(name: str) -> HubEncoder:
    """Loads a model by hub name or from a folder. Remote code is never run."""
    try:
        with _quiet(), torch.random.fork_rng(devices=[]):
            model, report = transformers.AutoModel.from_pretrained(
                name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
            )
    except (ImportError, KeyError, OSError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())
        if "trust_remote_code" in cause:
            cause = "it needs code of its own, which tilefuse does not run"
        elif isinstance(error, OSError) and not os.path.isdir(name):
            cause = f"it is no folder here, and the Hugging Face hub did not give it. {cause}"
        raise ValueError(f"cannot load the encoder {name}: {cause}") from error
    if missing := sorted(x for x in report["missing_keys"] if "pooler" not in x and "mask_token" not in x):
        raise ValueError(f"cannot load the encoder {name}: it lacks weights, such as {missing[0]}")
    model = getattr(model, "vision_model", model)  # CLIP's and SigLIP's
    if model.main_input_name != "pixel_values":
        raise ValueError(f"{name} is a {model.config.model_type} model, which takes no images")
    try:
        processing = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
    except OSError:  # a model saved without its processor has no such file
        processing = {}
    input_side = 16 * _patch_size(model.config)
    statistics = {"mean": processing.get("image_mean") or MEAN, "std": processing.get("image_std") or STD}
    return HubEncoder(model, statistics | {"input_size": (3, input_side, input_side)}).eval()


def _patch_size(config: Any) -> int:
    patch = getattr(config, "patch_size", None) or 16
    return patch if isinstance(patch, int) else patch[0]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences transformers, which would warn about the unused heads' weights."""
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
