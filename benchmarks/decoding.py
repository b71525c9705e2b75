"""Times one core's reading of JPEG files into batches: decoded, from the cache, and by torchvision alone.

python -m benchmarks.decoding [--baseline FOLDER]

FOLDER holds another version of tilefuse, as `pip install --target FOLDER` leaves it. Each version runs in its
own process, and the cases take turns, so that a busy machine slows them alike.
"""

import argparse
import contextlib
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.tables import table
from tilefuse.data import open_data, training_batches

WIDTH, HEIGHT, SIDE = 500, 375, 336  # a usual ImageNet file, and the side that it has for views of 224
IMAGES, BATCH_SIZE, ROUNDS = 256, 64, 5


def write_photographs(folder: Path) -> None:
    """Noise that weakens with its frequency, as a photograph's detail does."""
    rng, shape = np.random.default_rng(0), (2 * WIDTH, 2 * HEIGHT)
    scene = np.zeros((2 * HEIGHT, 2 * WIDTH, 3))
    for grain, weight in {64: 0.5, 16: 0.25, 4: 0.15, 1: 0.1}.items():
        noise = rng.integers(256, size=(2 * HEIGHT // grain, 2 * WIDTH // grain, 3), dtype=np.uint8)
        scene += weight * np.asarray(Image.fromarray(noise).resize(shape, Image.Resampling.BICUBIC))
    picture = Image.fromarray(scene.astype(np.uint8))
    for number, (left, top) in enumerate(rng.integers((WIDTH, HEIGHT), size=(IMAGES, 2)).tolist()):
        picture.crop((left, top, left + WIDTH, top + HEIGHT)).save(folder / f"{number}.jpg", quality=90)


def epoch(case: str, folder: Path) -> Callable[[], None]:
    """A function that reads every image once."""
    if case == "torchvision":
        from torchvision.io import decode_jpeg, read_file

        warnings.filterwarnings("ignore", category=DeprecationWarning)  # torchvision is retiring its decoders
        paths = list(map(str, folder.glob("*.jpg")))

        def decode() -> None:
            for path in paths:
                decode_jpeg(read_file(path))

        return decode

    images = open_data(folder).train
    if case == "cached":
        from tilefuse.data.cache import with_cache  # a baseline may not have it

        images = with_cache(images, SIDE, folder / "cache", lambda _: None)
    batches = training_batches(images, BATCH_SIZE, side=SIDE, seed=0, workers=0)

    def read() -> None:
        for _ in range(IMAGES // BATCH_SIZE):
            next(batches)

    return read


def serve(folder: Path) -> None:
    """For each case named on standard input, prints the images a second of one epoch."""
    torch.set_num_threads(1)
    prepared = functools.cache(epoch)
    for line in sys.stdin:
        read = prepared(line.strip(), folder)
        start = time.perf_counter()
        read()
        print(IMAGES / (time.perf_counter() - start), flush=True)


def start_server(folder: Path, site: Path | None) -> subprocess.Popen[str]:
    env = os.environ | {"OMP_NUM_THREADS": "1"} | ({"PYTHONPATH": str(site)} if site else {})
    command = [sys.executable, "-m", "benchmarks.decoding", "--serve", str(folder)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, text=True)


def rate(server: subprocess.Popen[str], case: str) -> float:
    print(case, file=server.stdin, flush=True)
    if not (answer := server.stdout.readline()):
        raise SystemExit(f"the case {case!r} failed")
    return float(answer)


def compare(baseline: Path | None) -> str:
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        write_photographs(folder)
        ours = stack.enter_context(start_server(folder, None))
        cases = {
            "tilefuse, cold": (ours, "cold"),
            "tilefuse, cached": (ours, "cached"),
            "torchvision's decoding alone": (ours, "torchvision"),
        }
        if baseline:
            cases = {"baseline": (stack.enter_context(start_server(folder, baseline)), "cold")} | cases
        # The first round fills the cache and warms the others up.
        _, *rounds = ([rate(*case) for case in cases.values()] for _ in range(1 + ROUNDS))
    medians = [statistics.median(rates) for rates in zip(*rounds, strict=True)]
    rows = [[case, f"{x:,.0f}", f"{x / medians[0]:.2f}×"] for case, x in zip(cases, medians, strict=True)]
    return table([f"JPEGs of {WIDTH}×{HEIGHT} to {SIDE}², one core", "images/s", "ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--baseline", type=Path, metavar="FOLDER", help="another tilefuse to time")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.baseline and not (arguments.baseline / "tilefuse/__init__.py").is_file():
        parser.error(f"{arguments.baseline} holds no package named tilefuse")
    if arguments.serve:
        serve(arguments.serve)
    else:
        print(compare(arguments.baseline))
