"""A whole clip: its checks, its one pass and its scores."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilefuse.data.images import spread
from tilefuse.data.video import open_clip
from tilefuse.data.video_folder import FrameFolder
from tilefuse.tracking.encoders import Encoder, find_encoder, untrained_copy
from tilefuse.tracking.features import FeatureMaps
from tilefuse.tracking.masks import Mask
from tilefuse.tracking.output import check_output, replacing
from tilefuse.tracking.start import first_mask, first_points
from tilefuse.tracking.tracker import Tracked, Tracker, check_settings
from tilefuse.tracking.truth import open_truths
from tilefuse.tracking.writing import file_names, frame_writer
from tilefuse.utils.devices import find_device

_CALIBRATION_FRAMES = 8
_Path = str | os.PathLike[str]


def track(
    encoder: Encoder,
    frames: _Path,
    out: _Path,
    *,
    mask: _Path | None = None,
    keypoints: _Path | None = None,
    truth: _Path | Sequence[_Path] | None = None,
    untrained: bool = False,
    overlay: bool = True,
    layer: int | None = None,
    size: int | None = None,
    context: int = 7,
    temperature: float = 0.1,
    top_k: int = 5,
    radius: int | None = 12,
    device: str | torch.device = "auto",
    on_frame: Callable[[int, int], None] | None = None,
) -> dict[str, Any]:
    """The `tilefuse track` command, whose `--json` is what it returns. See `Tracker` for the settings.

    `on_frame` gets how many frames are done, and how many there are. After an error, `out` is as it was.
    """
    given = {"frames": frames, "mask": mask, "keypoints": keypoints, "truth": truth}
    inputs = {argument: _paths(value) for argument, value in given.items()}
    (folder,) = _paths(out)
    if mask is None and keypoints is None:
        raise ValueError("there is nothing to track: give a mask, keypoints or both")
    if untrained and not inputs["truth"]:
        raise ValueError("the untrained encoder is only scored, so it needs the truth")
    check_settings(context, temperature, top_k, radius)
    device = find_device(device)
    clip = open_clip(frames, without=inputs["mask"])
    if isinstance(clip, FrameFolder):
        clip.check_sizes()
    painted = None if mask is None else first_mask(inputs["mask"][0], clip)
    points = None if keypoints is None else first_points(inputs["keypoints"][0], clip)
    truths = open_truths(inputs["truth"], painted, points, clip)
    check_output(folder, file_names(clip, painted, points, overlay), inputs)

    start = Tracked(painted.numbers if painted else None, points.places if points else None)
    settings: dict[str, Any] = {
        "context": context,
        "temperature": temperature,
        "top_k": top_k,
        "radius": radius,
    }
    with replacing(folder) as stage, frame_writer(stage, clip, painted, points, overlay) as write:
        model, seed = find_encoder(encoder)
        models = {"tracked": model} | ({"untrained": untrained_copy(model, seed)} if untrained else {})
        maps = {name: FeatureMaps(x, clip.size, layer, size, device) for name, x in models.items()}
        if untrained:
            maps["untrained"].calibrate(clip.read(spread(len(clip), _CALIBRATION_FRAMES)))
        (first,) = clip.read([0])
        numbers = _without_void(painted) if painted else None
        trackers = {
            name: Tracker(x, first, mask=numbers, keypoints=start.keypoints, **settings)
            for name, x in maps.items()
        }
        for row, frame in enumerate(clip):
            guesses = {name: tracker.step(frame) if row else start for name, tracker in trackers.items()}
            write(row, frame, guesses["tracked"])
            for scorer in truths:
                scorer.add(row, guesses | {"copy": start})
            if on_frame:
                on_frame(row + 1, len(clip))

    scores = {name: {k: v for x in truths for k, v in x.scores(name).items()} for name in (*trackers, "copy")}
    used = maps["tracked"]
    return {
        "frames": len(clip),
        "objects": painted.objects if painted else [],
        "keypoints": points.names if points else [],
        "grid": list(trackers["tracked"].grid),
        "settings": {"layer": used.layer, "size": min(used.size), **settings},
        **scores["tracked"],
        "copy": scores["copy"] or None,
        "untrained": scores.get("untrained"),
    }


def _paths(given: _Path | Sequence[_Path] | None) -> list[Path]:
    listed = [given] if isinstance(given, str | os.PathLike) else given or []
    return [Path(os.path.expanduser(path)) for path in listed]


def _without_void(mask: Mask) -> np.ndarray:
    return np.where(np.isin(mask.numbers, mask.objects), mask.numbers, 0)
