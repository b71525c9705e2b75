"""Versioned, checksummed safetensors files with a JSON header. Reading one runs no code."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tilefuse.utils.checks import check_format


class UnreadableFileError(ValueError):
    """The file is cut short, or is not safetensors."""


class ForeignFileError(UnreadableFileError):
    """The file is safetensors, but of another format."""


class ChecksumError(UnreadableFileError):
    """The contents have changed since they were written."""


@dataclass(frozen=True)
class TensorFormat:
    """One kind of file. The `_key` fields name entries of the safetensors metadata."""

    version: int
    version_key: str
    header_key: str
    checksum_key: str
    checksum: Callable[[str, dict[str, Tensor]], str]  # of the header's text and the tensors
    constants: dict[str, str] = field(default_factory=dict)  # entries that identify the format

    def write(self, path: Path, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """`tensors` are contiguous and share no memory: see `cpu_copy`. The write is not atomic."""
        text = json.dumps(header)
        metadata = self.constants | {
            self.version_key: str(self.version),
            self.header_key: text,
            self.checksum_key: self.checksum(text, tensors),
        }
        path.touch()
        mode = path.stat().st_mode  # from the umask; safetensors writes 0600
        with writing_tensors(path):
            save_file(tensors, path, metadata)
        path.chmod(mode)

    def read(self, path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Returns the header and the tensors."""
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                version = metadata.get(self.version_key, "")
                if not version.isdecimal() or not self.constants.items() <= metadata.items():
                    raise ForeignFileError("it has no format version")
                check_format(int(version), self.version, path)
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise UnreadableFileError(str(error)) from error
        text = metadata.get(self.header_key, "")
        if metadata.get(self.checksum_key) != self.checksum(text, tensors):
            raise ChecksumError("its checksum is wrong")
        return json.loads(text), tensors


@contextlib.contextmanager
def writing_tensors(path: Path) -> Iterator[None]:
    """safetensors reports a full disk with an error of its own, which names no file."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"cannot write {path.name}: {error}") from error


def cpu_copy(tensor: Tensor) -> Tensor:
    """A contiguous copy on the CPU, as safetensors needs."""
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
