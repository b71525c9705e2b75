"""`track`: validates the inputs, runs a `Tracker` over a clip, and writes and scores the result."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilefuse.data.images import evenly_spaced
from tilefuse.data.video import open_clip
from tilefuse.data.video_folder import FrameFolder
from tilefuse.encoders.sources import Source, load_encoder, run_record
from tilefuse.evaluation.sources import fresh_copy
from tilefuse.tracking.arrays import as_file, is_in_memory
from tilefuse.tracking.features import FeatureMaps
from tilefuse.tracking.masks import Mask
from tilefuse.tracking.output import check_output, replacing
from tilefuse.tracking.start import first_keypoints, first_mask
from tilefuse.tracking.tracker import Tracked, Tracker, check_settings
from tilefuse.tracking.truth import open_scorers
from tilefuse.tracking.writing import file_names, frame_writer
from tilefuse.utils.devices import find_device
from tilefuse.utils.files import writing

_CALIBRATION_FRAMES = 8
_Path = str | os.PathLike[str]


def track(
    encoder: Source,
    frames: _Path | np.ndarray | Sequence[np.ndarray],
    out: _Path,
    *,
    mask: _Path | np.ndarray | None = None,
    keypoints: _Path | np.ndarray | None = None,
    truth: _Path | Sequence[_Path] | np.ndarray | None = None,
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
    """Tracks a mask, keypoints or both through a clip, and writes the result. This is `tilefuse track`.

    It runs a `Tracker`, which describes the method. Memory does not grow with the clip's length, and after
    an error `out` is unchanged.

    Args:
        encoder: As for `Tracker`.
        frames: A video file, a folder of frames, or RGB arrays (T, H, W, 3).
        out: The output folder. It gets a PNG mask per frame, `keypoints.csv` and `overlay.mp4`, as they
            apply. These replace an earlier result there.
        mask: An image of the first frame's objects, of the frame's size, or their ids (H, W).
        keypoints: The first frame's keypoints: a CSV file of x and y, JHMDB's .mat file, or an array (K, 2).
        truth: The ground truth to score against: a folder of masks, a file of keypoints, or both;
            or the masks' ids (T, H, W).
        untrained: Also score the same encoder untrained. Requires `truth`.
        overlay: Whether to write `overlay.mp4`.
        layer: As for `Tracker`.
        size: As for `Tracker`.
        context: As for `Tracker`.
        temperature: As for `Tracker`.
        top_k: As for `Tracker`.
        radius: As for `Tracker`.
        device: As for `Tracker`.
        on_frame: Called after each frame with (frames done, total frames).

    Returns:
        The dict that `tilefuse track --json` prints: `"frames"`, `"objects"`, `"keypoints"`, `"grid"` and
        `"settings"`. With `truth`, it adds percentages: `"J"` and `"F"` for masks (Perazzi et al., 2016, "A
        Benchmark Dataset and Evaluation Methodology for Video Object Segmentation") and `"PCK"` for
        keypoints. `"copy"` has the scores of repeating the first frame's labels, and `"untrained"` those of
        the untrained encoder.

    Example:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> from tilefuse.encoders import create_encoder
        >>> from tilefuse.tracking import track
        >>> Path("frames").mkdir()
        >>> for t in range(3):  # a square that moves to the right
        ...     frame = Image.new("RGB", (32, 32))
        ...     frame.paste("red", (4 * t, 8, 4 * t + 16, 24))
        ...     frame.save(f"frames/{t}.png")
        >>> mask = Image.new("L", (32, 32))
        >>> mask.paste(1, (0, 8, 16, 24))
        >>> mask.save("mask.png")
        >>> encoder = create_encoder("resnet_32px", 32)  # untrained: use a run or a pretrained model
        >>> result = track(encoder, "frames", "out", mask="mask.png", layer=1, size=32)
        >>> result["frames"], result["objects"]
        (3, [1])
        >>> sorted(path.name for path in Path("out").glob("[!.]*"))
        ['0.png', '1.png', '2.png', 'overlay.mp4']
    """
    given: dict[str, Any] = {"frames": frames, "mask": mask, "keypoints": keypoints, "truth": truth}
    settings: dict[str, Any] = {
        "context": context,
        "temperature": temperature,
        "top_k": top_k,
        "radius": radius,
    }
    with tempfile.TemporaryDirectory() as scratch:
        inputs = {
            argument: [as_file(argument, value, Path(scratch))] if is_in_memory(value) else _paths(value)
            for argument, value in given.items()
        }
        return _track(
            encoder, inputs, _paths(out)[0], untrained, overlay, layer, size, settings, device, on_frame
        )


def _track(
    encoder: Source,
    inputs: dict[str, list[Path]],
    folder: Path,
    untrained: bool,
    overlay: bool,
    layer: int | None,
    size: int | None,
    settings: dict[str, Any],
    device: str | torch.device,
    on_frame: Callable[[int, int], None] | None,
) -> dict[str, Any]:
    if not inputs["mask"] and not inputs["keypoints"]:
        raise ValueError("there is nothing to track: give a mask, keypoints or both")
    if untrained and not inputs["truth"]:
        raise ValueError("the untrained encoder is only scored, so it needs the truth")
    check_settings(**settings)
    device = find_device(device)
    clip = open_clip(inputs["frames"][0], exclude=inputs["mask"])
    if isinstance(clip, FrameFolder):
        clip.check_sizes()
    initial_mask = first_mask(inputs["mask"][0], clip) if inputs["mask"] else None
    points = first_keypoints(inputs["keypoints"][0], clip) if inputs["keypoints"] else None
    scorers = open_scorers(inputs["truth"], initial_mask, points, clip)
    check_output(folder, file_names(clip, initial_mask, points, overlay), inputs)

    start = Tracked(initial_mask.ids if initial_mask else None, points.xy if points else None)
    with (
        writing(folder),
        replacing(folder) as stage,
        frame_writer(stage, clip, initial_mask, points, overlay) as write,
    ):
        model, seed = load_encoder(encoder), (run_record(encoder) or {}).get("seed", 0)
        models = {"tracked": model} | ({"untrained": fresh_copy(model, seed)} if untrained else {})
        maps = {name: FeatureMaps(x, clip.size, layer, size, device) for name, x in models.items()}
        if untrained:
            maps["untrained"].calibrate(clip.read(evenly_spaced(len(clip), _CALIBRATION_FRAMES)))
        (first,) = clip.read([0])
        ids = _without_void(initial_mask) if initial_mask else None
        trackers = {
            name: Tracker(x, first, mask=ids, keypoints=start.keypoints, **settings)
            for name, x in maps.items()
        }
        for index, frame in enumerate(clip):
            predictions = {
                name: tracker.step(frame) if index else start for name, tracker in trackers.items()
            }
            write(index, frame, predictions["tracked"])
            for scorer in scorers:
                scorer.add(index, predictions | {"copy": start})
            if on_frame:
                on_frame(index + 1, len(clip))

    scores = {
        name: {k: v for x in scorers for k, v in x.scores(name).items()} for name in (*trackers, "copy")
    }
    used = maps["tracked"]
    return {
        "frames": len(clip),
        "objects": initial_mask.objects if initial_mask else [],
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
    return np.where(np.isin(mask.ids, mask.objects), mask.ids, 0)
