"""The settings that all methods have, and their validation."""

import math
import numbers
import os
import types
import typing
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar

from tilefuse.methods.base import Method
from tilefuse.utils.checks import check_choice

if TYPE_CHECKING:
    from tilefuse.data import Images

OPTIMIZERS = ("adamw", "lars", "sgd")
_PAIR = tuple[float, float]
_TYPE_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
    _PAIR: "two numbers",
    types.NoneType: "none",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The hyperparameters that every method has.

    Each method's subclass adds its own, and its defaults are those of the method's paper. Values are
    type-checked and validated on construction.

    Attributes:
        encoder: The encoder's name, for `tilefuse.encoders.create_encoder`.
        image_size: The side of the square views, in pixels.
        batch_size: The global batch size, summed over all processes.
        epochs: The length of the run, unless it is given in steps or minutes.
        optimizer: "adamw", "lars" or "sgd".
        learning_rate: The learning rate at the end of the warm-up. It is not scaled by the batch size.
        final_learning_rate: The learning rate at the end of the cosine decay.
        betas: AdamW's betas.
        momentum: The momentum of LARS and SGD.
        weight_decay: The initial weight decay. It applies to weight matrices only.
        final_weight_decay: The weight decay at the end of the run. None keeps it constant.
        warmup: The fraction of the run over which the learning rate rises linearly.
        max_gradient_norm: Gradients are clipped to this global norm. None disables clipping.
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

    def __post_init__(self) -> None:
        hints = typing.get_type_hints(type(self))  # a subclass's annotations may be strings
        for name in (field.name for field in fields(self)):
            object.__setattr__(self, name, _coerce(name, getattr(self, name), hints[name]))
        self._check_at_least(1, "image_size", "batch_size", "epochs")
        self._check_choice(OPTIMIZERS, "optimizer")
        self._check_positive("learning_rate", "max_gradient_norm")
        self._check_at_least(0, "final_learning_rate", "weight_decay", "final_weight_decay")
        self._check_fraction("warmup", "momentum")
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
    if type(value) in allowed and not isinstance(value, float):
        return value
    raise ValueError(f"{name} must be {' or '.join(_TYPE_NAMES[kind] for kind in allowed)}; got {value!r}")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
