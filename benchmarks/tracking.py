"""J and F of `tilefuse track` with its defaults on clips in DAVIS's layout, beside the baselines.

python -m benchmarks.tracking --data PATH --encoder RUN_OR_NAME [--name NAME] [--untrained] [CLIP ...]
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from tilefuse.tracking import track

RESULTS = Path(__file__).with_name("results") / "tracking.json"


def clips_in(data: Path) -> dict[str, tuple[Path, Path]]:
    """Each clip's folders of frames and of masks. The full DAVIS keeps them under 480p."""
    frames, masks = (data / name for name in ("JPEGImages", "Annotations"))
    if (frames / "480p").is_dir():
        frames, masks = frames / "480p", masks / "480p"
    return {x.name: (frames / x.name, x) for x in sorted(masks.glob("*/")) if (frames / x.name).is_dir()}


def measure(encoder: str, frames: Path, masks: Path, out: Path, untrained: bool) -> dict:
    first = min(masks.glob("[!.]*.png"))
    result = track(encoder, frames, out, mask=first, truth=masks, untrained=untrained)
    scores = {"tracked": result, "untrained": result["untrained"], "copy": result["copy"]}
    return {
        "frames": result["frames"],
        "objects": len(result["objects"]),
        "grid": result["grid"],
        "settings": result["settings"],
        **{name: {x: round(score[x], 2) for x in "JF"} for name, score in scores.items() if score},
    }


def markdown(clips: dict) -> str:
    kinds = [x for x in ("tracked", "untrained", "copy") if all(x in result for result in clips.values())]
    columns = [(kind, metric) for kind in kinds for metric in "JF"]
    rows = {clip: [result[kind][x] for kind, x in columns] for clip, result in clips.items()}
    weights = [result["objects"] for result in clips.values()]  # DAVIS's mean is over objects
    rows["mean"] = [statistics.fmean(column, weights) for column in zip(*rows.values(), strict=True)]
    lines = [["clip", *map(" ".join, columns)], ["---", *["---:"] * len(columns)]]
    lines += [[clip, *(f"{x:.1f}" for x in row)] for clip, row in rows.items()]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clips", nargs="*", metavar="CLIP", help="by default all")
    parser.add_argument("--data", type=Path, required=True, help="the folder of JPEGImages and Annotations")
    parser.add_argument("--encoder", required=True, help="as for tilefuse track")
    parser.add_argument(
        "--name", help="the encoder's name in the results; by default its last path component"
    )
    parser.add_argument("--untrained", action="store_true", help="score the encoder untrained too")
    parser.add_argument("--out", type=Path, help="keep each clip's masks and overlay in a folder here")
    arguments = parser.parse_args()
    clips = clips_in(arguments.data)
    if not clips:
        parser.error(f"{arguments.data} holds no JPEGImages/CLIP with an Annotations/CLIP")
    if unknown := set(arguments.clips) - set(clips):
        parser.error(f"there is no clip {unknown.pop()!r}; choose from {', '.join(clips)}")

    name, measured = arguments.name or Path(arguments.encoder).name, {}
    with tempfile.TemporaryDirectory() as scratch:
        for clip in arguments.clips or clips:
            out = (arguments.out or Path(scratch)) / clip
            measured[clip] = measure(arguments.encoder, *clips[clip], out, arguments.untrained)
            results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
            results.setdefault(name, {})[clip] = measured[clip]
            RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    print(markdown(measured))


if __name__ == "__main__":
    main()
