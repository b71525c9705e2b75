"""The settings that all methods share, and their checks."""

import math
import numbers
import os
import types
import typing
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar

from tilefuse.methods.base import Method
from tilefuse.utils.checks import check_choice

if TYPE_CHECKING:
    from tilefuse.data import Images

OPTIMIZERS = ("adamw", "lars", "sgd")
_PAIR = tuple[float, float]
_KINDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
    _PAIR: "two numbers",
    types.NoneType: "none",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to train. Each method's subclass adds its own options, and defaults to its paper's."""

    for_tracking: ClassVar[bool] = False  # whether the encoder is judged by tracking, and not by classifying

    encoder: str  # a name for `create_encoder`
    image_size: int = 224
    batch_size: int  # of all ranks together
    epochs: int
    optimizer: str = "adamw"
    learning_rate: float  # at its peak; it is not scaled by the batch size
    final_learning_rate: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)  # AdamW's
    momentum: float = 0.9  # LARS's and SGD's
    weight_decay: float
    final_weight_decay: float | None = None  # None keeps it constant
    warmup: float  # a share of the run
    max_gradient_norm: float | None = None

    def __post_init__(self) -> None:
        hints = typing.get_type_hints(type(self))  # a subclass's annotations may be strings
        for name in (field.name for field in fields(self)):
            object.__setattr__(self, name, _typed(name, getattr(self, name), hints[name]))
        self._at_least(1, "image_size", "batch_size", "epochs")
        self._one_of(OPTIMIZERS, "optimizer")
        self._positive("learning_rate", "max_gradient_norm")
        self._at_least(0, "final_learning_rate", "weight_decay", "final_weight_decay")
        self._share("warmup", "momentum")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas must be from 0 to below 1; got {self.betas}")

    def build(self) -> Method:
        """The untrained method. It creates its encoder before it draws any other random number."""
        raise NotImplementedError

    def open(self, data: Any) -> "Images":
        """The samples to train on. A method that needs more than pictures reads `data` in its own way."""
        from tilefuse.data import open_data

        return open_data(data).train

    def _at_least(self, least: int, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and value < least:
                raise ValueError(f"{name} must be at least {least}; got {value}")

    def _positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ValueError(f"{name} must be above 0; got {value}")

    def _up_to(self, most: int, *names: str) -> None:
        for name in names:
            if not 0 <= (value := getattr(self, name)) <= most:
                raise ValueError(f"{name} must be from 0 to {most}; got {value}")

    def _share(self, *names: str) -> None:
        self._up_to(1, *names)

    def _range_of_shares(self, *names: str) -> None:
        for name in names:
            least, most = getattr(self, name)
            if not 0 < least <= most <= 1:
                raise ValueError(f"{name} must be two shares above 0, the smaller first; got {least}, {most}")

    def _one_of(self, choices: Collection[str], name: str) -> None:
        check_choice(name, getattr(self, name), choices)


def _typed(name: str, value: Any, annotation: Any) -> Any:
    """`value` in its field's type: JSON gives a list for a pair, and people write 1 for 1.0."""
    either = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    kinds = typing.get_args(annotation) if either else (annotation,)
    if not all(kind in _KINDS for kind in kinds):  # a user's subclass checks its other types itself
        return value
    if float in kinds and _is_number(value):
        return float(value)
    if int in kinds and _is_number(value) and isinstance(value, numbers.Integral):
        return int(value)
    if str in kinds and isinstance(value, os.PathLike):
        return os.fspath(value)
    if _PAIR in kinds and isinstance(value, tuple | list) and len(value) == 2 and all(map(_is_number, value)):
        return tuple(map(float, value))
    if type(value) in kinds and not isinstance(value, float):
        return value
    raise ValueError(f"{name} must be {' or '.join(_KINDS[kind] for kind in kinds)}; got {value!r}")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
