"""A model's file: safetensors, with JSON in its metadata. Reading one runs no code."""

import hashlib
from pathlib import Path
from typing import Any

from torch import Tensor

from tilefuse.utils.files import replacing
from tilefuse.utils.tensor_files import (
    ChecksumError,
    ForeignFileError,
    TensorFormat,
    UnreadableFileError,
    cpu_copy,
)


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].double().numpy().astype("<f8").tobytes())
    return digest.hexdigest()


# Version 2 adds fields, whose defaults give version 1's model.
FORMAT = TensorFormat(2, "format", "model", "sha256", _checksum, {"kind": "tilefuse table model"})


def write_model(path: Path, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    with replacing(path) as partial:
        FORMAT.write(partial, description, {name: cpu_copy(x) for name, x in tensors.items()})


def read_model(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        raise ValueError(f"{path} is not a model's file" if path.exists() else f"{path} does not exist")
    try:
        return FORMAT.read(path)
    except ForeignFileError as error:
        raise ValueError(f"{path} holds tensors, but is not a model from `tilefuse chainz fit`") from error
    except ChecksumError as error:
        raise ValueError(f"{path} is damaged: its contents do not match their checksum") from error
    except UnreadableFileError as error:
        raise ValueError(
            f"{path} is not a model from `tilefuse chainz fit`, or is damaged ({error})"
        ) from error
