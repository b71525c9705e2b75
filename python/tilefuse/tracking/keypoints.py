"""Reads keypoints from a CSV file or from JHMDB's joint_positions.mat."""

import contextlib
import csv
import dataclasses
import re
import unicodedata
from pathlib import Path

import numpy as np

from tilefuse.data.pixels import error_text
from tilefuse.utils.extras import train_extra
from tilefuse.utils.printing import printable

JHMDB_JOINTS = (
    "neck",
    "belly",
    "face",
    *(
        f"{side}_{x}"
        for x in ("shoulder", "hip", "elbow", "knee", "wrist", "ankle")
        for side in ("right", "left")
    ),
)
_NAME_COLUMNS = ("keypoint", "name", "joint", "label", "point", "id")
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
_MAX_VALUE = 1e9  # far beyond any real value, and keeps squared distances finite
_THOUSANDS = re.compile(r",(?=[0-9]{3}\.)|\.(?=[0-9]{3},)| (?=[0-9]{3}\b)")  # 1,288.5, 1.288,5 or 1 288
_FORMULA_PREFIXES = tuple("=+-@")


@dataclasses.dataclass(frozen=True)
class Keypoints:
    names: list[str]
    frames: dict[int, np.ndarray]  # frame index from 0 -> (K, 2): x and y in pixels from 0, or NaN


def read_keypoints(path: Path) -> Keypoints:
    try:
        return _from_mat(path) if path.suffix.lower() == ".mat" else _from_csv(path)
    except UnicodeDecodeError as error:
        raise ValueError(f"{printable(path)} is not UTF-8 text; save it as CSV UTF-8") from error
    except (OSError, ValueError, csv.Error) as error:
        raise ValueError(f"cannot read keypoints from {printable(path)}: {error_text(error)}") from error


def escape_formula(name: str) -> str:
    """Escapes a name that a spreadsheet would run as a formula. `read_keypoints` undoes this."""
    return f"'{name}" if name.startswith(_FORMULA_PREFIXES) else name


def _from_mat(path: Path) -> Keypoints:
    with train_extra():
        from scipy.io import loadmat

    with path.open("rb") as file:
        try:
            positions = np.atleast_3d(loadmat(file, variable_names=["pos_img"])["pos_img"]).astype(float)
        except KeyError:
            raise ValueError("it has no pos_img") from None
        except Exception as error:  # on a damaged file, SciPy raises errors of many types
            raise ValueError(f"it is damaged, or no MATLAB file of version 7 or earlier ({error})") from error
    if positions.ndim != 3 or len(positions) != 2 or not positions.size or np.isinf(positions).any():
        raise ValueError(f"pos_img must be finite, of shape (2, joints, frames); got {positions.shape}")
    count = positions.shape[1]
    names = list(JHMDB_JOINTS) if count == len(JHMDB_JOINTS) else [str(x) for x in range(count)]
    return Keypoints(names, dict(enumerate(positions.T - 1)))  # MATLAB counts pixels from 1


def _from_csv(path: Path) -> Keypoints:
    rows, separator = _rows(path)
    name_column = next((x for x in _NAME_COLUMNS if x in rows[0][1]), None)
    points: dict[int, dict[str, list[float]]] = {}
    for line, row in rows:
        frame = _number(row.get("frame", "0"), "frame", line, separator)
        if not (frame >= 0 and frame.is_integer()):
            raise ValueError(f"line {line}: frame is {row['frame']!r}, and must be a whole number from 0")
        in_frame = points.setdefault(int(frame), {})
        name = unicodedata.normalize("NFC", row[name_column]) if name_column else str(len(in_frame))
        name = name[1:] if name.startswith("'") and name[1:].startswith(_FORMULA_PREFIXES) else name
        if not name or name in in_frame:
            problem = f"{name!r} appears twice in frame {frame:.0f}" if name else "the keypoint has no name"
            raise ValueError(f"line {line}: {problem}")
        in_frame[name] = [_number(row[axis], axis, line, separator) for axis in "xy"]
        if np.isnan(in_frame[name]).sum() == 1:
            raise ValueError(f"line {line}: give both x and y, or neither")
    names = list(dict.fromkeys(name for frame in sorted(points) for name in points[frame]))
    if name_column is None and any(len(in_frame) != len(names) for in_frame in points.values()):
        raise ValueError("its frames differ in their number of keypoints, so it needs a column keypoint")
    _check_spelling(points)
    absent = [np.nan, np.nan]
    return Keypoints(
        names, {row: np.array([x.get(name, absent) for name in names]) for row, x in points.items()}
    )


def _check_spelling(points: dict[int, dict[str, list[float]]]) -> None:
    """Raises if a name is spelt two ways across frames. Similar names within one frame are allowed."""
    similar: dict[str, dict[str, set[int]]] = {}
    for frame, in_frame in points.items():
        for name in in_frame:
            key = re.sub(r"[ _.]", "", unicodedata.normalize("NFKC", name).casefold())
            similar.setdefault(key, {}).setdefault(name, set()).add(frame)
    for (first, frames), *others in (spellings.items() for spellings in similar.values()):
        for name, other_frames in others:
            if frames.isdisjoint(other_frames):
                raise ValueError(
                    f"{first!r} in frame {min(frames)} and {name!r} in frame {min(other_frames)} "
                    "look like one keypoint; spell them the same, or give them distinct names"
                )


def _rows(path: Path) -> tuple[list[tuple[int, dict[str, str]]], str]:
    """The data rows with their line numbers, and the separator. Lines above the header are skipped."""
    for separator in ",;\t":
        with path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
            lines = ((reader.line_num, [" ".join(x.split()) for x in row]) for row in reader)
            for _, row in lines:
                header = [re.sub(r"\s*[(\[](px|pixels?)[)\]]\Z", "", x.casefold()) for x in row]
                if "x" in header and "y" in header:
                    filled = [(line, cells) for line, cells in lines if any(cells)]
                    return _by_column(header, filled), separator
    raise ValueError("it needs a header with the columns x and y, and may have keypoint and frame")


def _by_column(header: list[str], lines: list[tuple[int, list[str]]]) -> list[tuple[int, dict[str, str]]]:
    if repeated := [x for x in ("frame", "x", "y") if header.count(x) > 1]:
        raise ValueError(f"it has several columns {repeated[0]}; give each keypoint a row")
    width = max(column for column, x in enumerate(header, 1) if x)
    if long := [line for line, cells in lines if any(cells[width:])]:
        raise ValueError(f"line {long[0]} has more cells than the header")
    if not lines:
        raise ValueError("it has no row under its header")
    return [(line, dict(zip(header, cells + [""] * width, strict=False))) for line, cells in lines]


def _number(text: str, column: str, line: int, separator: str) -> float:
    if text.casefold() in _MISSING:
        return np.nan
    if re.fullmatch(r"[1-9],[0-9]{3}", text) and separator != ";":  # ";" implies decimal commas
        raise ValueError(f"line {line}: {column} is {text!r}, which is ambiguous; write it with no comma")
    with contextlib.suppress(ValueError):
        value = float(_THOUSANDS.sub("", text).replace(",", ".").replace("−", "-"))
        if abs(value) < _MAX_VALUE:
            return value
    raise ValueError(f"line {line}: {column} is {text!r}, which is not a number under a billion")
