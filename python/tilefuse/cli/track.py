import json
from pathlib import Path
from typing import Annotated, Any

import typer

from tilefuse.cli.errors import UsageError, as_usage_error, require_extra
from tilefuse.cli.terminal import SOURCE_HELP, print_table, status_line
from tilefuse.utils.printing import printable


def track(
    frames: Annotated[Path, typer.Option(help="A folder of frames, or a video file.")],
    first_frame: Annotated[
        Path | None, typer.Option(help="Save the first frame as this PNG, to paint a mask on, and exit.")
    ] = None,
    encoder: Annotated[
        str | None,
        typer.Option(help=SOURCE_HELP),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder for the masks, keypoints.csv and overlay.mp4.")
    ] = None,
    mask: Annotated[
        Path | None, typer.Option(help="The first frame's mask, or that frame with the objects painted over.")
    ] = None,
    keypoints: Annotated[
        Path | None, typer.Option(help="The first frame's keypoints: a CSV with x and y, or JHMDB's .mat.")
    ] = None,
    truth: Annotated[
        list[Path] | None,
        typer.Option(
            help="Ground truth to score against: a folder of masks or a keypoint file. Repeat for both."
        ),
    ] = None,
    untrained: Annotated[bool, typer.Option("--untrained", help="Add an untrained baseline.")] = False,
    no_overlay: Annotated[bool, typer.Option("--no-overlay", help="Skip overlay.mp4.")] = False,
    layer: Annotated[
        int | None, typer.Option(help="The block to take features from: 1 is the first, -1 the last.")
    ] = None,
    size: Annotated[
        int | None,
        typer.Option(min=1, help="Resize frames to this shorter side, in pixels, for the encoder."),
    ] = None,
    context: Annotated[
        int, typer.Option(min=0, help="Previous frames to match against, besides the first frame.")
    ] = 7,
    temperature: Annotated[float, typer.Option(help="Softmax temperature for cosine similarities.")] = 0.1,
    top_k: Annotated[int, typer.Option(min=1, help="Neighbours that vote on each cell's label.")] = 5,
    radius: Annotated[int, typer.Option(min=0, help="Search radius, in feature map cells.")] = 12,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Propagate the first frame's masks or keypoints through a video."""
    require_extra("timm", "safetensors", "PIL", "av", "scipy", "transformers")
    if first_frame is not None:
        if mask is not None or keypoints is not None:
            raise UsageError("--first-frame tracks nothing; leave it out once you have a mask or keypoints")
        _save_first_frame(frames, first_frame)
        return
    if mask is None and keypoints is None:
        raise UsageError(
            "there is nothing to track: give --mask, --keypoints or both; "
            "--first-frame first.png saves a frame to paint the mask on"
        )
    if encoder is None or out is None:
        missing = "--encoder, such as facebook/dinov2-small" if encoder is None else "--out, a folder"
        raise UsageError(f"tracking needs {missing}")
    from tilefuse import tracking

    with as_usage_error(), status_line("Loading the clip and the encoder") as on_stage:
        result = tracking.track(
            encoder,
            frames,
            out,
            mask=mask,
            keypoints=keypoints,
            truth=truth,
            untrained=untrained,
            overlay=not no_overlay,
            layer=layer,
            size=size,
            context=context,
            temperature=temperature,
            top_k=top_k,
            radius=radius,
            device=device,
            on_frame=lambda done, count: on_stage(f"Frame {done} of {count}"),
        )
    if as_json:
        print(json.dumps(result))
        return
    if result["copy"]:
        _print_scores(result)
    counts = {"object": len(result["objects"]), "keypoint": len(result["keypoints"])}
    tracked = " and ".join(_pluralise(count, noun) for noun, count in counts.items() if count)
    rows, columns = result["grid"]
    hint = "" if no_overlay else ", and overlay.mp4 there shows it"
    print(
        f"Tracked {tracked} through {_pluralise(result['frames'], 'frame')}, on {rows}×{columns} cells "
        f"of layer {result['settings']['layer']}. The result is in {printable(out)}{hint}."
    )


def _save_first_frame(frames: Path, path: Path) -> None:
    from tilefuse.tracking import save_first_frame

    with as_usage_error():
        save_first_frame(frames, path)
    print(f"Saved {printable(path)}. Fill each object in it with a bright colour, then give it as --mask.")


def _pluralise(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _print_scores(result: dict[str, Any]) -> None:
    lines = {"tracked": result}
    if len(result.get("by_object", ())) > 1:
        lines |= {f"  object {number}": scores for number, scores in result["by_object"].items()}
    lines |= {"untrained encoder": result["untrained"], "copy of the first frame": result["copy"]}
    formatted = {name: _format_scores(scores) for name, scores in lines.items() if scores}
    header = list(formatted["tracked"])
    rows = [(name, *(found.get(x, "") for x in header)) for name, found in formatted.items()]
    print_table(("", *header), rows, numeric=header)


def _format_scores(scores: dict[str, Any]) -> dict[str, str]:
    found = (
        {"J": scores["J"], "F": scores["F"], "J&F": (scores["J"] + scores["F"]) / 2} if "J" in scores else {}
    )
    found |= {f"PCK@{threshold}": value for threshold, value in scores.get("PCK", {}).items()}
    return {name: f"{value:.1f}" for name, value in found.items()}
