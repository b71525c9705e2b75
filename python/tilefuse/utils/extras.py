"""Turns the import error of an optional dependency into advice to install the train extra."""

import contextlib
from collections.abc import Iterator

# The extra's packages in pyproject.toml, by the names under which they are imported.
TRAIN_MODULES = {
    "PIL",
    "accelerate",
    "av",
    "matplotlib",
    "openpyxl",
    "pandas",
    "pycocotools",
    "rich",
    "safetensors",
    "scipy",
    "sentence_transformers",
    "sklearn",
    "tensorboard",
    "timm",
    "torchmetrics",
    "torchvision",
    "transformers",
    "typer",
    "xgboost",
}


class MissingExtraError(ModuleNotFoundError):
    """The message says what to install."""


def missing(module: str) -> MissingExtraError:
    message = f"{module} is missing; install the train extra: pip install 'tilefuse[train]'"
    return MissingExtraError(message, name=module)


@contextlib.contextmanager
def train_extra() -> Iterator[None]:
    """Wraps imports that need the train extra. Errors about other packages pass through unchanged."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in TRAIN_MODULES:
            raise
        raise missing(error.name).with_traceback(error.__traceback__) from None
