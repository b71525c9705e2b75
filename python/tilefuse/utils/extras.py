"""Turns the import error of an optional dependency into advice to install the extra that has it."""

import contextlib
from collections.abc import Iterator

# The extras' packages in pyproject.toml, by the names under which they are imported.
TRAIN_MODULES = {
    "PIL",
    "accelerate",
    "av",
    "matplotlib",
    "openpyxl",
    "pandas",
    "pycocotools",
    "python_calamine",
    "rich",
    "safetensors",
    "scipy",
    "sentence_transformers",
    "sklearn",
    "tensorboard",
    "timm",
    "tomli_w",
    "torchmetrics",
    "torchvision",
    "transformers",
    "typer",
    "xgboost",
}
OTHER_EXTRAS = {
    "datasets": "data",
    "pillow_heif": "data",
    "pyarrow": "data",
    "mlflow": "mlflow",
    "wandb": "wandb",
}


class MissingExtraError(ModuleNotFoundError):
    """The message says what to install."""


def missing(module: str) -> MissingExtraError:
    extra = OTHER_EXTRAS.get(module, "train")
    message = f"{module} is missing; install the {extra} extra: pip install 'tilefuse[{extra}]'"
    return MissingExtraError(message, name=module)


@contextlib.contextmanager
def train_extra() -> Iterator[None]:
    """Wraps imports that need an extra. Errors about other packages pass through unchanged."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in TRAIN_MODULES and error.name not in OTHER_EXTRAS:
            raise
        raise missing(error.name).with_traceback(error.__traceback__) from None
