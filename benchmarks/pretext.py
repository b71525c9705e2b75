"""What each pretext task's tiny preset learns: its score on held-out images, and a linear probe's.

python -m benchmarks.pretext --data PATH [--rgbd PATH] [--runs FOLDER] [METHOD ...]
"""

import argparse
import dataclasses
import json
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from benchmarks.tables import table
from tilefuse.bench.machine import describe_machine
from tilefuse.cli.heap import freed_memory_kept
from tilefuse.data import Images, open_data, ordered_batches
from tilefuse.evaluation import evaluate
from tilefuse.methods import Method, settings_for
from tilefuse.methods.cross_channel import UNITS, CrossChannel
from tilefuse.methods.pretext import PretextClassifier
from tilefuse.pictures.reconstruction import unpatchify
from tilefuse.training import pretrain
from tilefuse.views import STD

METHODS = ("context", "jigsaw", "rotation", "colorization", "split-brain", "inpainting")
RGBD = {"channels": "rgbd", "image_size": 48, "output_size": 12, "batch_size": 16, "epochs": 100}
RESULTS = Path(__file__).with_name("results") / "pretext.json"


def train_or_load(name: str, images: Images, run: Path, options: dict) -> tuple[Method, dict]:
    """Returns the trained method, with its heads, and a record of the run. An existing run is reused."""
    cost = run.with_suffix(".json")
    if not cost.exists():
        start = time.process_time()
        with freed_memory_kept():  # as `tilefuse train` does
            steps = pretrain(name, images, run, settings=options, device="cpu", workers=0).steps
        seconds = round(time.process_time() - start)
        cost.write_text(json.dumps({"steps": steps, "cpu_seconds": seconds, "machine": describe_machine()}))
    record = json.loads((run / "run.json").read_text())
    settings = settings_for(name, **record["settings"])
    method, tensors = settings.build().eval(), load_file(run / "checkpoint.safetensors")
    method.load_state_dict({key: tensors[f"method/{key}"] for key in method.state_dict()})
    summary = {"settings": dataclasses.asdict(settings), "side": record["data"]["side"], **record["hardware"]}
    return method, summary | json.loads(cost.read_text())


def random_views(method: Method, images: Images, side: int, passes: int) -> Iterator[tuple[Tensor, ...]]:
    generator = torch.Generator().manual_seed(0)
    for _ in range(passes):
        for pixels, sizes, _ in ordered_batches(images, 100, side=side, workers=0):
            yield method.views((pixels, sizes), generator)


def estimates(method: Method, views: tuple[Tensor, ...]) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
    """Yields, per target: its name, the estimate and the truth (B, C, h, w), and weights (B, h, w)."""
    if isinstance(method, CrossChannel):
        channels = method.channels(*views)
        for name, outputs in method.outputs(channels).items():
            truth, valid = method.truth(channels, name)
            yield name, UNITS[name] * method.targets[name].estimate(outputs), UNITS[name] * truth, valid
    else:
        (images, mask), levels = views, 255 * torch.tensor(STD)[:, None, None]
        predicted = unpatchify(method.predict(images, mask), method.patch_size, images.shape[2])
        yield "rgb", levels * predicted, levels * images, method.holes(mask)[:, 0].float()


@torch.no_grad()
def pretext_scores(method: Method, train: Images, held_out: Images, side: int) -> dict:
    """Accuracy against chance, or RMS errors against those of predicting the training set's mean."""
    views = random_views(method, held_out, side, passes=max(1, 200 // len(held_out)))
    if isinstance(method, PretextClassifier):
        correct = torch.cat([(method.logits(*x[:-1]).argmax(-1) == x[-1]).flatten() for x in views])
        chance = 100 / method.head[-1].out_features
        return {"accuracy": {"trivial": chance, "trained": 100 * correct.double().mean().item()}}

    sample = train.subset(torch.randperm(len(train), generator=torch.Generator().manual_seed(0))[:1000])
    on_train = collect_estimates(method, random_views(method, sample, side, max(1, 200 // len(sample))))
    means = {}
    for name, (_, truth, weights) in on_train.items():
        means[name] = (truth * weights[:, None]).sum((0, 2, 3), keepdim=True) / weights.sum()
    return {
        f"{name}_error": {
            "trivial": rms_error(means[name], truth, weights),
            "trained": rms_error(estimate, truth, weights),
        }
        for name, (estimate, truth, weights) in collect_estimates(method, views).items()
    }


def collect_estimates(method: Method, batches: Iterator[tuple[Tensor, ...]]) -> dict[str, list[Tensor]]:
    parts = defaultdict(list)
    for views in batches:
        for name, *tensors in estimates(method, views):
            parts[name].append(tensors)
    return {name: [torch.cat(x) for x in zip(*rows, strict=True)] for name, rows in parts.items()}


def rms_error(estimate: Tensor, truth: Tensor, weights: Tensor) -> float:
    return (((estimate - truth).square().mean(1) * weights).sum() / weights.sum()).sqrt().item()


def measure(name: str, path: str, runs: Path) -> dict:
    data = open_data(path)
    if data.test is None:
        raise SystemExit(f"{path} has no test part")
    method, summary = train_or_load(name, data.train, runs / name, {})
    probe = evaluate(runs / name, path, "linear")
    return summary | {
        "pretext": pretext_scores(method, data.train, data.test, summary["side"]),
        "linear": {"untrained": probe["untrained"]["top1"], "trained": probe["top1"]},
    }


def measure_rgbd(path: str, runs: Path) -> dict:
    """Every fifth pair is held out."""
    pairs = settings_for("split-brain", **RGBD).open(path)
    held = torch.arange(len(pairs)) % 5 == 4
    train, held_out = pairs.subset(~held), pairs.subset(held)
    method, summary = train_or_load("split-brain", train, runs / "split-brain-rgbd", RGBD)
    sizes = {"train": len(train), "held_out": len(held_out)}
    return summary | {"pairs": sizes, "pretext": pretext_scores(method, train, held_out, summary["side"])}


def markdown(results: dict) -> str:
    rows = []
    for name, result in results.items():
        scores = [
            "{} {trivial:.1f} → **{trained:.1f}**".format(metric.replace("_", " "), **score)
            for metric, score in result["pretext"].items()
        ]
        probe = "{untrained:.1f} → **{trained:.1f}**".format(**result["linear"]) if "linear" in result else ""
        rows.append(
            [f"`{name}`", result["settings"]["epochs"], result["cpu_seconds"], "; ".join(scores), probe]
        )
    return table(["method", "epochs", "CPU seconds", "pretext score", "linear probe"], rows, words=(0, 3))


def record(name: str, result: dict) -> None:
    results = (json.loads(RESULTS.read_text()) if RESULTS.exists() else {}) | {name: result}
    ordered = {key: results[key] for key in (*METHODS, "split-brain-rgbd") if key in results}
    RESULTS.write_text(json.dumps(ordered, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("methods", nargs="*", metavar="METHOD", help="by default all")
    parser.add_argument("--data", help="labelled images with a test part, as for tilefuse eval")
    parser.add_argument("--rgbd", help="folders rgb and depth, for split-brain on RGB-D")
    parser.add_argument("--runs", type=Path, default="build/pretext", help="a run found here is reused")
    arguments = parser.parse_args()
    if unknown := set(arguments.methods) - set(METHODS):
        parser.error(f"there is no method {unknown.pop()!r}; choose from {', '.join(METHODS)}")
    if not arguments.data and (arguments.methods or not arguments.rgbd):
        parser.error("give --data, or --rgbd alone")

    for name in arguments.methods or METHODS if arguments.data else ():
        record(name, measure(name, arguments.data, arguments.runs))
    if arguments.rgbd:
        record("split-brain-rgbd", measure_rgbd(arguments.rgbd, arguments.runs))
    print(markdown(json.loads(RESULTS.read_text())))


if __name__ == "__main__":
    main()
