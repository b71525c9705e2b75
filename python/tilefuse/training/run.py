"""`pretrain`: from images to a run folder with an encoder in it."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tilefuse.utils.checks import check_integer
from tilefuse.utils.extras import train_extra


@dataclass(frozen=True)
class Summary:
    """A finished run."""

    encoder: Path  # for tilefuse.encoders.load_encoder, or timm
    pictures: list[Path]
    steps: int
    seconds: float  # of training
    loss: float  # of the last step
    images_per_second: float
    unreadable: int  # images that were skipped
    classes: list[str] | None = None  # their names, if the data gives any; training reads no label


def pretrain(
    method: str,
    data: Any,
    out: str | os.PathLike[str],
    *,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device = "auto",
    precision: str = "auto",
    workers: int | None = None,
    checkpoint_seconds: float | None = None,
    quiet: bool = False,
) -> Summary:
    """Trains an encoder as `tilefuse train` does. docs/training.md explains each argument.

    `data` is a path, a torch Dataset or a tensor of images. `settings` replace the preset's, by name.

    Raises:
        ValueError: an argument, the data or the folder is unfit. `out` is as it was.
        FloatingPointError: the run diverged. Its last good checkpoint is kept.
        KeyboardInterrupt: after Ctrl-C or SIGTERM, once the run is saved.
    """
    # These take seconds to import, and `train` needs none of them.
    with train_extra():
        from tilefuse.training.display import Display
        from tilefuse.training.folder import RunFolder
        from tilefuse.training.hardware import open_hardware
        from tilefuse.training.plan import Request
        from tilefuse.training.sitting import Sitting

    if workers is not None:
        check_integer("workers", workers, least=0)
    if checkpoint_seconds is not None and not 0 <= checkpoint_seconds <= math.inf:
        raise ValueError(f"checkpoint_seconds must be 0 or more; got {checkpoint_seconds}")
    request = Request(method, preset, dict(settings or {}), seed, epochs, steps, minutes)
    folder = RunFolder(Path(out).expanduser(), resume=resume, overwrite=overwrite)
    with open_hardware(device) as hardware, folder:
        display = Display(quiet=quiet or hardware.rank > 0)
        sitting = Sitting(request, data, folder, hardware, precision, display)
        if sitting.finished:
            display.say(f"{folder.path} is finished already.")
        else:
            sitting.train(workers, checkpoint_seconds)
        result = sitting.record["result"]
    summary = Summary(
        folder.encoder,
        [folder.path / "pictures" / name for name in result["pictures"]],
        **{name: result[name] for name in ("steps", "seconds", "loss", "images_per_second", "unreadable")},
        classes=sitting.images.classes,
    )
    display.say(
        f"Trained {summary.steps} steps in {summary.seconds:.0f} s, at {summary.images_per_second:,.0f} "
        f"images/s. Unreadable images: {summary.unreadable}."
    )
    display.say(f"Saved {', '.join(map(str, [summary.encoder, *summary.pictures]))}")
    return summary
