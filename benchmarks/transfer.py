"""Transfer benchmarks: classification by block and by label fraction, and the tasks on VOC and COCO.

python -m benchmarks.transfer layers|labels --data LABELLED_IMAGES --encoder RUN
python -m benchmarks.transfer segmentation|detection|instances|multilabel --data DAVIS --backgrounds PHOTOS \
    --encoder RUN_OR_NAME
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.pasted_objects import write_scenes
from tilefuse.bench.machine import describe_machine
from tilefuse.evaluation import evaluate
from tilefuse.evaluation.options import DENSE

RESULTS = Path(__file__).with_name("results") / "transfer.json"
FRACTIONS, FROZEN = (0.01, 0.03, 0.1, 0.3, 1.0), 2
CLIPS, EPOCHS = ["blackswan", "car-shadow", "dog"], 3
RECORDED_KEYS = ("top1", "miou", "map", "map50", "box_map", "map_voc07", "settings")


def scores(point: dict) -> dict:
    pair = {"trained": point, "untrained": point["untrained"]}
    return {
        name: {key: result[key] for key in RECORDED_KEYS if key in result} for name, result in pair.items()
    }


def layers(arguments: argparse.Namespace) -> dict:
    plot = RESULTS.with_name("transfer_layers.png")
    result = evaluate(arguments.encoder, arguments.data, "layers", curve=plot)
    blocks = [{key: x[key] for key in ("block", "name", "features")} | scores(x) for x in result["layers"]]
    return {"sizes": result["sizes"], "blocks": blocks}


def labels(arguments: argparse.Namespace) -> dict:
    options = {"fraction": FRACTIONS, "freeze": FROZEN, "curve": RESULTS.with_name("transfer_labels.png")}
    result = evaluate(arguments.encoder, arguments.data, "finetune", **options)
    curve = [{"labels": point["sizes"]["labelled"]} | scores(point) for point in result["curve"]]
    return {"sizes": result["sizes"], "freeze": FROZEN, "curve": curve}


def dense(arguments: argparse.Namespace) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        write_scenes(arguments.data, CLIPS, arguments.backgrounds, Path(scratch))
        result = evaluate(
            arguments.encoder, scratch, arguments.part, epochs=EPOCHS, predictions=arguments.predictions
        )
    return {"epochs": EPOCHS, "sizes": result["sizes"]} | scores(result)


def describe(encoder: str) -> tuple[str, dict]:
    """The encoder's name in the results, and for a run its number of steps. A run is named by its method."""
    run = Path(encoder)
    if not (run / "run.json").is_file():
        return run.name, {}
    last = json.loads((run / "log.jsonl").read_text().splitlines()[-1])
    return json.loads((run / "run.json").read_text())["method"], {"pretraining_steps": last["step"]}


def main() -> None:
    parts = {"layers": layers, "labels": labels} | dict.fromkeys(DENSE, dense)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument(
        "--data", type=Path, required=True, help="labelled images, or clips in DAVIS's layout"
    )
    parser.add_argument("--encoder", required=True, help="a run, or a timm model's name")
    parser.add_argument("--backgrounds", type=Path, help="a folder of photographs to paste the objects on")
    parser.add_argument("--predictions", type=Path, help="where to draw the masks or boxes")
    arguments = parser.parse_args()

    name, run = describe(arguments.encoder)
    measured = run | {"machine": describe_machine()} | parts[arguments.part](arguments)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results.setdefault(arguments.part, {})[name] = measured
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(measured, indent=1))


if __name__ == "__main__":
    main()
