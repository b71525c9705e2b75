"""Scores tracked masks and keypoints against a clip's ground truth, one frame at a time."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from tilefuse.data.video_base import Clip
from tilefuse.data.video_folder import FrameFolder, list_frames
from tilefuse.tracking.keypoints import read_keypoints
from tilefuse.tracking.masks import Mask, read_mask
from tilefuse.tracking.scores import PCK_THRESHOLDS, boundary_accuracy, keypoint_errors, region_similarity
from tilefuse.tracking.start import InitialKeypoints, require_size
from tilefuse.tracking.tracker import Tracked
from tilefuse.utils.printing import printable


class MaskScorer:
    """Accumulates J and F. As in DAVIS, the first and last frames are excluded, and objects weigh equally."""

    def __init__(self, folder: Path, mask: Mask, clip: Clip) -> None:
        files = _files_by_frame(folder, clip)
        self.first = read_mask(files[0])
        require_size(files[0], self.first.size, clip)
        self.pairs = _pair_objects(mask, self.first, files[0])
        self.files = {index: file for index, file in files.items() if 0 < index < len(clip) - 1}
        if not self.files:
            raise ValueError(
                f"{printable(folder)} has no mask to score: the first and last frames are left out"
            )
        for file in self.files.values():
            require_size(file, read_mask(file, self.first).size, clip)
        self.sums: dict[str, np.ndarray] = {}

    def add(self, index: int, predictions: dict[str, Tracked]) -> None:
        if index not in self.files:
            return
        true = read_mask(self.files[index], self.first).ids
        for name, prediction in predictions.items():
            sums = self.sums.setdefault(name, np.zeros((len(self.pairs), 2)))
            for position, (tracked_id, true_id) in enumerate(self.pairs.items()):
                masks = np.asarray(prediction.mask) == tracked_id, true == true_id  # void is background
                sums[position] += region_similarity(*masks), boundary_accuracy(*masks)

    def scores(self, name: str) -> dict[str, Any]:
        means = 100 * self.sums[name] / len(self.files)
        by_object = {str(x): {"J": j, "F": f} for x, (j, f) in zip(self.pairs, means.tolist(), strict=True)}
        j, f = means.mean(0).tolist()
        return {"J": j, "F": f, "by_object": by_object}


class KeypointScorer:
    """Accumulates PCK. As on JHMDB, the first frame is excluded, and keypoints weigh equally."""

    def __init__(self, path: Path, points: InitialKeypoints, clip: Clip) -> None:
        truth = read_keypoints(path)
        if missing := [name for name in points.names if name not in truth.names]:
            raise ValueError(f"the truth {printable(path)} has no keypoint {missing[0]!r}")
        self.columns = [truth.names.index(name) for name in points.names]
        self.frames = {index: true for index, true in truth.frames.items() if index > 0}
        if 0 not in truth.frames and max(truth.frames) == len(clip):
            raise ValueError(f"{printable(path)} seems to count frames from 1; count them from 0")
        if max(truth.frames) >= len(clip):
            raise ValueError(
                f"{printable(path)} goes up to frame {max(truth.frames)}, but {clip.label} has only "
                f"{len(clip)} frames; is it the truth of another clip?"
            )
        self.counts = np.zeros(len(self.columns))
        for true in self.frames.values():
            self.counts += ~np.isnan(keypoint_errors(true, true)[self.columns])
        if not self.counts.any():
            raise ValueError(
                f"{printable(path)} has nothing to score: PCK needs a frame after the first with two "
                "keypoints or more, whose box gives the body's size"
            )
        self.hits: dict[str, np.ndarray] = {}

    def add(self, index: int, predictions: dict[str, Tracked]) -> None:
        if index not in self.frames:
            return
        for name, prediction in predictions.items():
            predicted = np.full_like(self.frames[index], np.nan)
            predicted[self.columns] = prediction.keypoints
            errors = keypoint_errors(predicted, self.frames[index])[self.columns]
            hits = self.hits.setdefault(name, np.zeros((len(errors), len(PCK_THRESHOLDS))))
            hits += errors[:, None] <= PCK_THRESHOLDS

    def scores(self, name: str) -> dict[str, Any]:
        seen = self.counts > 0
        pck = 100 * (self.hits[name][seen] / self.counts[seen, None]).mean(0)
        return {"PCK": dict(zip(map(str, PCK_THRESHOLDS), pck.tolist(), strict=True))}


def open_scorers(
    paths: list[Path], mask: Mask | None, points: InitialKeypoints | None, clip: Clip
) -> list[MaskScorer | KeypointScorer]:
    """A scorer for each path: a folder holds masks, and a file holds keypoints."""
    scorers: list[MaskScorer | KeypointScorer] = []
    for path in paths:
        if not path.exists():
            raise ValueError(f"the truth {printable(path)} does not exist")
        if path.is_dir() and mask is not None:
            scorers.append(MaskScorer(path, mask, clip))
        elif not path.is_dir() and points is not None:
            scorers.append(KeypointScorer(path, points, clip))
        else:
            wanted = "a file of keypoints" if path.is_dir() else "a folder with a mask for each frame"
            raise ValueError(f"the truth {printable(path)} must be {wanted}")
    if len(set(map(type, scorers))) < len(scorers):
        raise ValueError("give at most one truth for the masks, and one for the keypoints")
    return scorers


def _pair_objects(mask: Mask, truth: Mask, file: Path) -> dict[int, int]:
    """Tracked id -> true id, by overlap: a mask saved in black and white or in colours has lost its ids."""
    pairs: dict[int, int] = {}
    for tracked_id in mask.objects:
        covered = np.bincount(truth.ids[mask.ids == tracked_id], minlength=256)
        free = [x for x in truth.objects if covered[x] and x not in pairs.values()]
        if not free:
            raise ValueError(
                f"the mask's object {tracked_id} lies on no object of its own in {printable(file)}, "
                f"which has {truth.objects}; is it the truth of another clip?"
            )
        pairs[tracked_id] = max(free, key=lambda x: covered[x])
    return pairs


def _files_by_frame(folder: Path, clip: Clip) -> dict[int, Path]:
    """Frame index -> mask file. Matched by name, with gaps allowed, or else in order."""
    files = {os.path.splitext(file)[0]: folder / file for file in list_frames(folder)}
    names = clip.names
    if names[0] in files:
        return {index: files[name] for index, name in enumerate(names) if name in files}
    # A video's frames have no file names, so its masks may be numbered from 1.
    if len(files) == len(names) and not (isinstance(clip, FrameFolder) and files.keys() & names):
        return dict(enumerate(files.values()))
    raise ValueError(
        f"the {len(files)} masks in {printable(folder)} do not match the {len(names)} frames: "
        f"name them as the frames are, starting with {printable(names[0])}.png"
    )
