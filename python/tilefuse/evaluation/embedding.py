"""`embed`: writes every image's features to a file, a batch at a time."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tilefuse.data.folders import Files
from tilefuse.data.opening import open_everything, source_name
from tilefuse.encoders.inference import Preprocessing, accept_size, encode_batches, explain_input_errors
from tilefuse.encoders.sources import Source, load_encoder
from tilefuse.encoders.tokens import image_and_patch_features
from tilefuse.evaluation.embedding_files import writer_for
from tilefuse.evaluation.encoding import feature_width
from tilefuse.utils.checks import check_integer
from tilefuse.utils.devices import find_device
from tilefuse.utils.files import replacing


@dataclass(frozen=True)
class EmbeddingFile:
    """What `embed` wrote.

    Attributes:
        path: The file.
        rows: How many images it has.
        width: The features of each.
        unreadable: Each image or shard that was left out -> the reason.

    Example:
        >>> import torch
        >>> from tilefuse.evaluation import embed
        >>> written = embed(torch.nn.Flatten(), torch.rand(5, 3, 8, 8), "pixels.npz", image_size=8)
        >>> written.rows, written.width, written.unreadable
        (5, 192, {})
    """

    path: Path
    rows: int
    width: int
    unreadable: dict[str, str]


def embed(
    source: Source,
    data: Any,
    out: str | os.PathLike[str],
    *,
    patches: bool = False,
    image_size: int | None = None,
    batch_size: int = 64,
    device: str | torch.device = "auto",
    on_progress: Callable[[int, int], object] = lambda done, total: None,
) -> EmbeddingFile:
    """Writes each image's features beside its name, in little memory. This is `tilefuse embed`.

    An unreadable image has neither a row nor a name. `out` is replaced only once the new file is whole.

    Args:
        source: The encoder: anything that `tilefuse.encoders.load_encoder` takes.
        data: The images, as for `tilefuse.data.open_data`. Those of every split are used.
        out: A `.npz` or `.parquet` file. It gets `names` (N,), relative to the data's folder, and the
            float32 `embeddings` (N, D).
        patches: Also write `patches` (N, h, w, C): the encoder's last feature map.
        image_size: The encoder's input, in pixels. It is required for a module with no `pretrained_cfg`.
        batch_size: Images in a forward pass.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`.
        on_progress: Called after each batch with (images done, all images).

    Example:
        >>> import numpy as np
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> from tilefuse.encoders import create_encoder
        >>> from tilefuse.evaluation import embed
        >>> Path("photos").mkdir()
        >>> Image.new("RGB", (64, 48), "orange").save("photos/a.jpg")
        >>> written = embed(create_encoder("resnet_32px", 32), "photos", "photos.npz")
        >>> with np.load("photos.npz") as file:
        ...     file["names"].tolist(), file["embeddings"].shape
        (['a.jpg'], (1, 384))
    """
    check_integer("batch_size", batch_size, least=1)
    path, device = Path(out).expanduser(), find_device(device)
    writer = writer_for(path)
    splits = open_everything(data)
    _check_output(path, data, all(isinstance(x._source, Files) for x in splits.values()))
    encoder = load_encoder(source).to(device, torch.float32)
    preprocessing = Preprocessing.from_encoder(encoder, image_size)
    accept_size(encoder, image_size)
    shapes = _shapes(encoder, preprocessing.size, device, patches)
    total = sum(map(len, splits.values()))
    _check_space(path, 4 * total * sum(shape.numel() for shape in shapes.values()) * writer.copies)

    rows = done = 0
    with replacing(path) as partial, writer(partial, shapes) as file:
        for prefix, images in splits.items():
            for outputs, indices in encode_batches(encoder, images, preprocessing, batch_size, patches):
                # A feature map's channels come last.
                arrays = [x.movedim(1, -1).contiguous().cpu().numpy() for x in outputs]
                file.write([prefix + images.short_name(index) for index in indices.tolist()], arrays)
                rows += len(indices)
                on_progress(done + int(indices[-1]) + 1, total)
            done += len(images)
    unreadable = {name: reason for images in splits.values() for name, reason in images.unreadable.items()}
    return EmbeddingFile(path, rows, shapes["embeddings"][0], unreadable)


@torch.no_grad()
def _shapes(encoder: Any, size: int, device: torch.device, patches: bool) -> dict[str, torch.Size]:
    """Of one image's row in each array."""
    shapes = {"embeddings": torch.Size([feature_width(encoder, size, device)])}
    if patches:
        with explain_input_errors(f"RGB images of {size} pixels"):
            _, maps = image_and_patch_features(encoder, torch.zeros(1, 3, size, size, device=device))
        shapes["patches"] = maps.movedim(1, -1).shape[1:]
    return shapes


def _check_output(path: Path, data: Any, image_files: bool) -> None:
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: it must be a file in a folder that exists and is writable")
    names = source_name(data)
    for name in [names] if isinstance(names, str) else names:
        if path.exists() and os.path.exists(name) and path.samefile(name):
            raise ValueError(f"{path} is the data itself; choose another file to write")
        if not image_files and os.path.isdir(name) and path.resolve().is_relative_to(os.path.realpath(name)):
            raise ValueError(f"{path} would be taken for a part of the data in {name}; write it elsewhere")


def _check_space(path: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(path.parent).free):
        raise ValueError(
            f"writing {path} needs {size / 1e9:,.1f} GB, and the disk has {free / 1e9:,.1f} GB free"
        )
