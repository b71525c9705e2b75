"""Builds the result that all protocols return: one curve point per label fraction, and notes."""

from collections.abc import Sequence
from typing import Any

from tilefuse.evaluation.blocks import Block
from tilefuse.evaluation.options import Options

Point = dict[str, Any]


def new_points(fractions: list[float]) -> list[Point]:
    return [{"fraction": float(fraction), "untrained": None} for fraction in fractions]


def record(point: Point, encoder: str, scores: dict[str, Any]) -> None:
    """Stores the trained encoder's scores at the point's top level, and the baseline's under its name."""
    point |= scores if encoder == "trained" else {encoder: scores}


def summary(options: Options, points: list[Point], classes: int, scored_on: str) -> dict[str, Any]:
    """The result, whose top-level scores are those of the largest fraction."""
    details = {"curve": points, "classes": classes, "scored_on": scored_on, "seed": options.seed}
    return {"protocol": options.protocol, **points[-1], **details}


def reason_to_hold_out(scored_on: str) -> str:
    return "The data has no test part, so" if scored_on == "held-out" else "For validation,"


def unvalidated(points: list[Point]) -> str:
    """The fractions with too few labels for validation, as text such as "1%, 3%"."""
    return ", ".join(f"{100 * x['fraction']:g}%" for x in points if not x["sizes"]["validation"])


def freezing_note(frozen: Sequence[Block], with_baseline: bool) -> list[str]:
    if not frozen:
        return []
    blocks = "Block 1 is" if len(frozen) == 1 else f"Blocks 1 to {len(frozen)} are"
    scratch = " The untrained encoder trains from scratch, with nothing frozen." if with_baseline else ""
    return [f"{blocks} frozen, up to and including {frozen[-1].name}.{scratch}"]
