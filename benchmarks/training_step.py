"""Images per second and peak memory of CPU training steps, against lightly's recipes. Needs Linux.

python -m benchmarks.training_step --data PATH [--json FILE] [--markdown FILE]
"""

import argparse
import functools
import json
import os
import statistics
import sys
import warnings
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.steps.lightly_recipes import RECIPES
from benchmarks.steps.trial import prepare_to_fork, run_trial
from benchmarks.steps.variants import VARIANTS, losses
from benchmarks.tables import table
from tilefuse.bench.allocator import pages_kept
from tilefuse.bench.machine import describe_machine
from tilefuse.data import open_data, ordered_batches
from tilefuse.methods.presets import Settings, settings_for
from tilefuse.utils.devices import has_fast_bfloat16

MAX_IMAGES = 10_000  # they are held decoded, so that neither side is timed on reading files


def worker_thread_splits(cores: int) -> list[tuple[int, int]]:
    """The (DataLoader workers, torch threads) that lightly's recipe chooses from."""
    half = max(cores // 2, 1)
    return sorted({(0, cores), (half, cores), (half, max(cores - half, 1)), (cores, cores)})


def compare(
    name: str, settings: Settings, pixels: Tensor, precision: str, cores: int, seconds: float, rounds: int
) -> dict:
    def measure(variant: str, workers: int, threads: int, with_memory: bool) -> dict:
        steps = functools.partial(losses, variant, name, settings, pixels, precision, workers)
        rate, peak = run_trial(steps, threads, seconds, max(workers, 1), with_memory)
        speed = rate * settings.batch_size
        print(
            f"{name}, {variant}, {workers} workers, {threads} threads: {speed:.0f} images/s", file=sys.stderr
        )
        return {"workers": workers, "threads": threads, "images_per_second": speed, "peak_bytes": peak}

    search = [measure("lightly", *split, with_memory=False) for split in worker_thread_splits(cores)]
    best = max(search, key=lambda trial: trial["images_per_second"])
    trials = {variant: [] for variant in VARIANTS}
    for index in range(rounds):  # in alternating order, to cancel any drift in the machine's speed
        for variant in list(VARIANTS)[:: -1 if index % 2 else 1]:
            split = (best["workers"], best["threads"]) if variant.startswith("lightly") else (0, cores)
            trials[variant].append(measure(variant, *split, with_memory=index == 0))
    variants = {}
    for variant, runs in trials.items():
        speeds = [trial["images_per_second"] for trial in runs]
        variants[variant] = runs[0] | {"images_per_second": statistics.median(speeds), "rounds": speeds}
    return {
        "encoder": settings.encoder,
        "batch_size": settings.batch_size,
        "search": search,
        "variants": variants,
    }


def markdown(results: dict) -> str:
    steps, gains = [], []
    for name, result in results["methods"].items():
        for variant, trial in result["variants"].items():
            figures = f"{trial['images_per_second']:.0f}", f"{trial['peak_bytes'] / 2**20:.0f}"
            steps.append([name, VARIANTS[variant], trial["workers"], trial["threads"], *figures])
        lightly, method, views, ops = (result["variants"][x]["images_per_second"] for x in VARIANTS)
        ratios = ops / lightly, method / lightly, views / method, ops / views
        gains.append([name, f"`{result['encoder']}`", result["batch_size"], *(f"{x:.2f}×" for x in ratios)])
    machine = results["machine"]
    caption = (
        f"Tiny presets in {results['precision']} on {results['cores']} cores of {machine['cpu']}, with torch"
        f" {machine['versions']['torch']} and lightly {machine['versions']['lightly']};"
        f" {results['allocator']}. The last three factors multiply to the speed-up. Memory is sampled. It"
        " includes the workers', and leaves out the imports and the images."
    )
    gains_header = ["method", "encoder", "batch", "speed-up", "method's code", "views", "fused ops"]
    steps_header = ["method", "variant", "workers", "threads", "images/s", "peak MiB"]
    tables = table(gains_header, gains, words=(0, 1)), table(steps_header, steps, words=(0, 1))
    return "\n\n".join([caption, *tables]) + "\n"


def load_pixels(source: str, side: int) -> Tensor:
    """uint8 (N, 3, H, W), channels last as PIL wants them."""
    images = open_data(source).train
    images = images.subset(range(min(len(images), MAX_IMAGES)))
    pixels = torch.cat([batch[0] for batch in ordered_batches(images, 256, side=side)])
    return pixels.contiguous(memory_format=torch.channels_last)


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, help="images, as for tilefuse train")
    parser.add_argument("--json", type=Path, default="benchmarks/results/training_step.json")
    parser.add_argument("--markdown", type=Path, default="benchmarks/results/training_step.md")
    parser.add_argument("--methods", nargs="+", choices=RECIPES, default=list(RECIPES))
    default_precision = "bf16" if has_fast_bfloat16(torch.device("cpu")) else "fp32"
    parser.add_argument(
        "--precision", choices=("fp32", "bf16"), default=default_precision, help="of every variant"
    )
    parser.add_argument("--seconds", type=float, default=2, help="how long a variant is timed in a round")
    parser.add_argument("--rounds", type=int, default=5, help="a variant's speed is their median")
    parser.add_argument("--cores", type=int, help="use only this many")
    parser.add_argument("--batch-size", type=int, help="in place of the presets'")
    arguments = parser.parse_args(command_line)

    available = sorted(os.sched_getaffinity(0))
    cores = len(available) if arguments.cores is None else arguments.cores
    if not 1 <= cores <= len(available):
        parser.error(f"--cores must be from 1 to {len(available)}")
    if not 0 <= arguments.seconds <= 3600:
        parser.error("--seconds must be from 0 to 3600")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    prepare_to_fork(available[:cores])
    warnings.filterwarnings("ignore", ".*weight_norm", FutureWarning)  # from lightly's DINO head

    overrides = {} if arguments.batch_size is None else {"batch_size": arguments.batch_size}
    try:
        presets = {name: settings_for(name, "tiny", **overrides) for name in arguments.methods}
        pixels = load_pixels(arguments.data, max(settings.image_size for settings in presets.values()))
        for path in (arguments.json, arguments.markdown):
            path.parent.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if len(pixels) < (needed := max(settings.batch_size for settings in presets.values())):
        parser.error(f"--data must hold a batch of {needed} images; it has {len(pixels)}")

    options = {
        "precision": arguments.precision,
        "cores": cores,
        "seconds": arguments.seconds,
        "rounds": arguments.rounds,
    }
    methods = {name: compare(name, settings, pixels, **options) for name, settings in presets.items()}
    machine = describe_machine() | {"threads": cores}
    with pages_kept() as allocator:  # only for its name: every variant ran under it
        results = {"machine": machine, "allocator": allocator, **options, "methods": methods}
    arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    arguments.markdown.write_text(markdown(results), encoding="utf-8")
    print(markdown(results), end="")


if __name__ == "__main__":
    main()
