"""The settings that all methods have, and their validation."""

import math
import numbers
import os
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn

from tilefuse.encoders.batch_norm import freeze_statistics
from tilefuse.encoders.channels import ChannelEncoder
from tilefuse.encoders.creation import SMALL, create_channel_encoder, create_encoder, is_vit
from tilefuse.encoders.pretrained import encoder_name, trainable_encoder
from tilefuse.methods.base import Method
from tilefuse.utils.checks import check_choice
from tilefuse.utils.private_apis import BATCH_NORM
from tilefuse.views import MEAN, STD

if TYPE_CHECKING:
    from tilefuse.data import Images

OPTIMIZERS = ("adamw", "lars", "sgd")
LR_SCHEDULES = ("cosine", "step", "constant")
DECAYED = ("matrices", "embeddings", "all")
_PAIR = tuple[float, float]
_TYPE_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
    nn.Module: "a module",
    _PAIR: "two numbers",
    types.NoneType: "none",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The hyperparameters that every method has.

    Each method's subclass adds its own. `settings_for(method, "paper")` has the authors' values. Values are
    type-checked and validated on construction.

    Attributes:
        encoder: The encoder's name, for `tilefuse.encoders.create_encoder`. With `init`, that model's.
        init: Trained weights to start from: any source that `tilefuse.encoders.load_encoder` takes.
        image_size: The side of the square views, in pixels.
        batch_size: The global batch size, summed over all processes.
        epochs: The length of the run, unless it is given in steps or minutes.
        optimizer: "adamw", "lars" or "sgd".
        learning_rate: The learning rate at the end of the warm-up. It is used as it is given.
        lr_schedule: What follows the warm-up: "cosine", "step" or "constant".
        final_learning_rate: The learning rate at the end of the cosine decay.
        lr_steps: For "step": when the rate first drops, and the time between drops, as fractions of the run.
        lr_gamma: For "step": each drop multiplies the rate by this.
        patch_embed_lr_scale: Multiplies the learning rate of a ViT's patch embedding.
        betas: AdamW's betas.
        momentum: The momentum of LARS and SGD.
        nesterov: Whether SGD's momentum is Nesterov's.
        weight_decay: The initial weight decay.
        weight_decay_on: "matrices"; "embeddings", which adds tokens and positions; or "all".
        final_weight_decay: The weight decay at the end of the run. None keeps it constant.
        warmup: The fraction of the run over which the learning rate rises linearly.
        max_gradient_norm: Gradients are clipped to this global norm. None disables clipping.
        freeze_encoder: The fraction of the run, from its start, in which only the new heads train.
        encoder_lr_scale: The learning rate of the encoder's last block, relative to the heads'.
        layer_decay: The learning rate of each of the encoder's blocks, relative to the next one's.
        freeze_batch_norm: Whether the encoder keeps the BatchNorm statistics of `init` throughout.
        calibrate_batch_norm: Whether the export's other BatchNorm statistics are of plain images, not views.
        for_tracking: A class variable: whether the encoder is evaluated by tracking, not classification.

    Example:
        >>> from dataclasses import dataclass
        >>> from tilefuse.methods import Settings
        >>> @dataclass(frozen=True, kw_only=True)
        ... class MySettings(Settings):
        ...     temperature: float = 0.2
        >>> schedule = {"epochs": 20, "learning_rate": 3e-3, "weight_decay": 0.05, "warmup": 0.05}
        >>> MySettings(encoder="resnet18", batch_size=64, **schedule).temperature
        0.2
        >>> MySettings(encoder="resnet18", batch_size=0, **schedule)
        Traceback (most recent call last):
        ValueError: batch_size must be at least 1; got 0
    """

    for_tracking: ClassVar[bool] = False

    encoder: str
    init: str | nn.Module | None = None
    image_size: int = 224
    batch_size: int
    epochs: int
    optimizer: str = "adamw"
    learning_rate: float
    final_learning_rate: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    momentum: float = 0.9
    weight_decay: float
    final_weight_decay: float | None = None
    warmup: float
    max_gradient_norm: float | None = None
    freeze_encoder: float = 0.0
    encoder_lr_scale: float = 1.0
    layer_decay: float = 1.0
    freeze_batch_norm: bool = False
    calibrate_batch_norm: bool = False
    # In every class, a new field's default is what runs did before it existed: see `stored_settings`.
    lr_schedule: str = "cosine"
    lr_steps: tuple[float, float] = (0.6, 0.2)
    lr_gamma: float = 0.1
    patch_embed_lr_scale: float = 1.0
    nesterov: bool = False
    weight_decay_on: str = "matrices"

    def __post_init__(self) -> None:
        hints = typing.get_type_hints(type(self))  # a subclass's annotations may be strings
        for name in (field.name for field in fields(self)):
            object.__setattr__(self, name, _coerce(name, getattr(self, name), hints[name]))
        self._check_at_least(1, "image_size", "batch_size", "epochs")
        self._check_choice(OPTIMIZERS, "optimizer")
        self._check_positive("learning_rate", "max_gradient_norm", "encoder_lr_scale", "layer_decay")
        self._check_at_least(0, "final_learning_rate", "weight_decay", "final_weight_decay")
        self._check_fraction("warmup", "momentum", "freeze_encoder", "layer_decay")
        self._check_choice(LR_SCHEDULES, "lr_schedule")
        self._check_choice(DECAYED, "weight_decay_on")
        self._check_fraction("lr_gamma")
        self._check_positive("patch_embed_lr_scale")
        if not all(0 < fraction <= 1 for fraction in self.lr_steps):
            raise ValueError(f"lr_steps must be two fractions in (0, 1]; got {self.lr_steps}")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas must be from 0 to below 1; got {self.betas}")

    def build(self) -> Method:
        """Creates the untrained method.

        An override must create the encoder before it draws any other random number, so that
        `tilefuse.encoders.untrained_twin` can reproduce the initial weights from the seed.
        """
        raise NotImplementedError

    def open(self, data: Any) -> "Images":
        """Opens the training set. Override it for data other than plain images, such as clips."""
        from tilefuse.data import open_data

        return open_data(data).train

    def _warn_about_data(self, count: int) -> None:
        """Called once a run knows how many images it has."""

    def _encoder(self, drop_path_rate: float | None = None, **options: Any) -> Any:
        """The encoder of `init`, or else a new one with timm's `options`. Only a ViT gets drop path."""
        if self.init is None:
            if drop_path_rate is not None and is_vit(self.encoder):
                options["drop_path_rate"] = drop_path_rate
            return create_encoder(self.encoder, self.image_size, **options)
        encoder = trainable_encoder(self.init, self.image_size, drop_path_rate or 0.0)
        if SMALL.get(self.encoder, (self.encoder,))[0] != (name := encoder_name(encoder)):
            raise ValueError(f"init is a {name}, so the encoder cannot be {self.encoder}: leave encoder out")
        for module in encoder.modules():
            if self.freeze_batch_norm and isinstance(module, BATCH_NORM):
                freeze_statistics(module)
        return encoder

    def _pretext_encoder(self) -> Any:
        """For the methods whose views and targets assume ImageNet's normalisation."""
        encoder = self._encoder()
        if (encoder.pretrained_cfg["mean"], encoder.pretrained_cfg["std"]) != (MEAN, STD):
            raise ValueError(
                "this method needs an init that takes ImageNet's mean and std: try simclr or dino"
            )
        return encoder

    def _channel_encoder(self, inputs: Sequence[str], **options: Any) -> Any:
        if self.init is None:
            return create_channel_encoder(self.encoder, self.image_size, inputs, **options)
        encoder = self._encoder().requires_grad_()  # a depth branch trains, though no feature uses it
        if not isinstance(encoder, ChannelEncoder) or list(encoder.branches) != list(inputs):
            raise ValueError(
                f"this method's encoder takes the channels {' and '.join(inputs)}, "
                "so init must be a run of the same method"
            )
        return encoder

    def _check_at_least(self, minimum: int, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and value < minimum:
                raise ValueError(f"{name} must be at least {minimum}; got {value}")

    def _check_positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ValueError(f"{name} must be above 0; got {value}")

    def _check_up_to(self, maximum: int, *names: str) -> None:
        for name in names:
            if not 0 <= (value := getattr(self, name)) <= maximum:
                raise ValueError(f"{name} must be from 0 to {maximum}; got {value}")

    def _check_fraction(self, *names: str) -> None:
        self._check_up_to(1, *names)

    def _check_fraction_range(self, *names: str) -> None:
        for name in names:
            low, high = getattr(self, name)
            if not 0 < low <= high <= 1:
                raise ValueError(
                    f"{name} must be two fractions in (0, 1], the smaller first; got {low}, {high}"
                )

    def _check_choice(self, choices: Collection[str], name: str) -> None:
        check_choice(name, getattr(self, name), choices)


def stored_settings(kind: type[Settings], stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings. Those that its release lacked take the class's defaults, and not the preset's."""
    return {x.name: x.default for x in fields(kind) if x.default is not MISSING} | dict(stored)


def replace_settings(settings: Settings, method: str, overrides: Mapping[str, Any]) -> Settings:
    """`dataclasses.replace`, with an error that lists the settings of `method`."""
    known = [field.name for field in fields(settings)]
    for name in overrides:
        if name not in known:
            raise ValueError(f"{method} has no setting {name!r}; its settings are {', '.join(known)}")
    return replace(settings, **overrides)


def _coerce(name: str, value: Any, annotation: Any) -> Any:
    """Converts `value` to its field's type, such as a JSON list to a tuple or 1 to 1.0, or raises."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    allowed = typing.get_args(annotation) if is_union else (annotation,)
    if not all(kind in _TYPE_NAMES for kind in allowed):  # a subclass validates other types itself
        return value
    if float in allowed and _is_number(value):
        return float(value)
    if int in allowed and _is_number(value) and isinstance(value, numbers.Integral):
        return int(value)
    if str in allowed and isinstance(value, os.PathLike):
        return os.fspath(value)
    if (
        _PAIR in allowed
        and isinstance(value, tuple | list)
        and len(value) == 2
        and all(map(_is_number, value))
    ):
        return tuple(map(float, value))
    if nn.Module in allowed and isinstance(value, nn.Module):
        return value
    if type(value) in allowed and not isinstance(value, float):
        return value
    raise ValueError(f"{name} must be {' or '.join(_TYPE_NAMES[kind] for kind in allowed)}; got {value!r}")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
