"""Settings that follow others, the starting weights or the data. A value that the user gave always stands."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from tilefuse.encoders.pretrained import nearest_multiple, patch_size, patch_size_of, training_name
from tilefuse.encoders.sources import load_encoder
from tilefuse.methods.settings import Settings, replace_settings

# A new head's first gradients are noise, and the early layers need the least change. New BatchNorm
# statistics, even of plain images, can wreck the features before any weight has moved.
FROM_TRAINED_WEIGHTS = {
    "freeze_encoder": 0.1,
    "encoder_lr_scale": 0.1,
    "layer_decay": 0.9,
    "freeze_batch_norm": True,
    "calibrate_batch_norm": True,
}
_LOCAL_CROP = 3 / 7  # of the image's side, as in DINO: 96 pixels of 224
_LENGTHS = {
    "patch_size": 2,
    "tile_size": 2,
    "output_size": 1,
    "gap": 0,
    "jitter": 0,
    "teacher_size": 1,
}  # the least
_SMALLEST_CROP = 18  # pixels on a side; smaller crops show too little
_MIN_BLUR_SIZE = 96  # pixels; blurring smaller views destroys them
_AT_IMAGES = 1_000_000  # get the preset's epochs; a tenth of them get about twice as many
_MOMENTUM_EPOCHS, _MIN_MOMENTUM_STEPS = 2, 20  # how far back a teacher's average reaches


def with_overrides(preset: Settings, method: str, overrides: Mapping[str, Any], scales: bool) -> Settings:
    """`scales` is true for a `base` preset, whose values follow the batch size and the image size."""
    resized = "image_size" in overrides
    follows_sizes = (scales or resized or overrides.get("init") is not None) and "local_size" not in overrides
    # The other values are checked first, as the local crops' size follows from them.
    placeholder = {"local_size": 1} if follows_sizes and hasattr(preset, "local_size") else {}
    settings = replace_settings(preset, method, placeholder | dict(overrides))

    values: dict[str, Any] = {}
    patch, size = 1, settings.image_size
    if overrides.get("init") is not None:
        values |= FROM_TRAINED_WEIGHTS
        if placeholder or not {"encoder", "image_size"} <= set(overrides):  # a resumed run gives them all
            source = load_encoder(overrides["init"])
            patch = patch_size(source)
            size = size if "image_size" in overrides else nearest_multiple(size, patch)
            values |= {"encoder": training_name(source), "image_size": size}
    elif placeholder:
        patch = patch_size_of(settings.encoder)
    if placeholder:
        ratio = _LOCAL_CROP if scales else preset.local_size / preset.image_size  # type: ignore[attr-defined]
        values["local_size"] = nearest_multiple(ratio * size, patch)
    values |= _lengths(preset, size, overrides)
    if scales:
        values |= _rates(preset, settings.batch_size) | _views(preset, size)
    return replace_settings(settings, method, _not_given(values, settings, overrides))


def for_data(preset: Settings, settings: Settings, given: Collection[str], count: int) -> Settings:
    """A `base` preset's values for a run on `count` images."""
    batch_size = min(settings.batch_size, count)
    epochs = preset.epochs * (_AT_IMAGES / count) ** (1 / 3) / (1 if settings.init is None else 10)
    values = _rates(preset, batch_size) | {"epochs": max(1, round(min(epochs, 10 * preset.epochs)))}
    if hasattr(preset, "queue_size"):  # few images may be among their own negatives
        values["queue_size"] = min(preset.queue_size, max(1, count // 4))
    steps = max(_MOMENTUM_EPOCHS * count // batch_size, _MIN_MOMENTUM_STEPS)
    for name in ("key_momentum", "teacher_momentum"):
        values[name] = min(getattr(preset, name, 0), round(1 - 1 / steps, 4))
    return replace_settings(settings, "base", _not_given(values, settings, given))


def _lengths(preset: Any, size: int, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The other lengths in pixels, in the preset's proportion to the image's side."""
    values = {
        name: max(getattr(preset, name) * size // preset.image_size, least)
        for name, least in _LENGTHS.items()
        if hasattr(preset, name)
    }
    if "jitter" in values:
        values["jitter"] = min(values["jitter"], overrides.get("gap", values["gap"]) // 2)
    elif "patch_size" in values and size % values["patch_size"]:  # inpainting's patches tile the image
        del values["patch_size"]
    if "teacher_size" in values:  # a smaller student is no reason for a worse teacher
        values["teacher_size"] = max(preset.teacher_size, min(values["teacher_size"], max(size, 224)))
    return values


def _rates(preset: Settings, batch_size: int) -> dict[str, Any]:
    """The `base` presets use AdamW, whose rate goes with the square root of the batch size."""
    return {"learning_rate": float(f"{preset.learning_rate * math.sqrt(batch_size / preset.batch_size):.3g}")}


def _views(preset: Any, size: int) -> dict[str, Any]:
    values: dict[str, Any] = {"blur": 0.0} if size < _MIN_BLUR_SIZE else {}
    if hasattr(preset, "crop_scale"):
        smallest = min(round((_SMALLEST_CROP / size) ** 2, 2), 0.5)
        values["crop_scale"] = max(preset.crop_scale[0], smallest), preset.crop_scale[1]
    return values


def _not_given(values: dict[str, Any], settings: Settings, given: Collection[str]) -> dict[str, Any]:
    return {name: x for name, x in values.items() if name not in given and hasattr(settings, name)}
