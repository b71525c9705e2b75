"""Times training steps on the CPU in float32, beside an earlier release of tilefuse.

pip install --no-deps --target OLD PATH_OF_THAT_RELEASE
python -m benchmarks.against_release --baseline OLD [--cases CASE ...] [--seconds S] [--keep-pages]

Each version runs in a process of its own, and they take turns, so that a busy machine slows both alike.
Both have glibc's default malloc, as a program that calls `train` has. With --keep-pages both keep their
freed pages, as `tilefuse train` does. That takes the page faults of large temporaries out of the ratio.
"""

import argparse
import contextlib
import dataclasses
import itertools
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from timm.layers import DropPath

import tilefuse
from benchmarks.tables import table
from tilefuse.methods import METHODS, settings_for
from tilefuse.training import Recipe, train

VIT_S = "dinov2-vit-s"  # ViT-S/14, 4 images of 224 pixels, and a drop path of 0.4 in every block
# A method's name stands for its tiny preset. The first release has no `distill`.
CASES = (VIT_S, *(name for name in METHODS if name != "distill"))
MIN_ROUNDS = 5
WARM_UP_STEPS = 2  # the optimizer makes its state in the first, so the heap still grows in the second
KEEP_PAGES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}


def steps_of(case: str) -> Iterator[float]:
    """Takes a step for each item, with public names that every release has."""
    if case == VIT_S:
        settings = settings_for("dinov2", "paper", encoder="vit_small_patch14_dinov2", batch_size=4)
    else:
        settings = settings_for(case, "tiny")
    if hasattr(settings, "freeze_prototypes"):  # as in nearly all of a run
        settings = dataclasses.replace(settings, freeze_prototypes=0)
    if case == VIT_S and hasattr(settings, "drop_path_uniform"):
        settings = dataclasses.replace(settings, drop_path_uniform=True)
    torch.manual_seed(0)
    method = settings.build()
    if case == VIT_S and not hasattr(settings, "drop_path_uniform"):
        for block in method.encoder.blocks:
            block.drop_path1, block.drop_path2 = DropPath(settings.drop_path), DropPath(settings.drop_path)

    count, side, frames = settings.batch_size, settings.image_size, 1 + getattr(settings, "references", 0)
    pixels = torch.randint(256, (count, 3 * frames, side, side), dtype=torch.uint8)
    names = [x.name for x in dataclasses.fields(Recipe) if hasattr(settings, x.name)]
    schedule = {name: getattr(settings, name) for name in names}
    batches = itertools.repeat((pixels, torch.full((count, 2), side)))
    return train(method, batches, Recipe(100_000, **schedule), torch.Generator().manual_seed(0))


def serve() -> None:
    """Prints where its tilefuse is. Then answers each line "CASE COUNT" with the seconds per step."""
    print(Path(tilefuse.__file__).resolve().parent, flush=True)
    current = None
    for case, count in map(str.split, sys.stdin):
        if case != current:
            current, steps = case, steps_of(case)
        start = time.perf_counter()
        for _ in range(int(count)):
            next(steps)
        print((time.perf_counter() - start) / int(count), flush=True)


class Version:
    """A process that runs `serve` on the tilefuse in the folder `site`, or else on the installed one."""

    def __init__(self, site: Path | None, malloc: dict[str, str]) -> None:
        paths = [site, Path(__file__).resolve().parents[1], os.environ.get("PYTHONPATH")]
        self.process = subprocess.Popen(
            [sys.executable, "-c", "from benchmarks.against_release import serve; serve()"],
            env=os.environ | malloc | {"PYTHONPATH": os.pathsep.join(str(x) for x in paths if x)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def read(self) -> str:
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"a timed process ended with status {self.process.wait()}")
        return line.strip()

    def time(self, case: str, count: int) -> float:
        print(case, count, file=self.process.stdin, flush=True)
        return float(self.read())

    def close(self) -> None:
        self.process.communicate()


def compare(versions: list[Version], case: str, seconds: float) -> list[str]:
    """A row of the table: each version's median time, and the median and range of the rounds' ratios."""
    for _ in range(WARM_UP_STEPS):
        pair = sum(version.time(case, 1) for version in versions)
    count = max(1, int(0.4 / pair))  # short turns, so that both meet the same noise
    times = {version: [] for version in versions}
    for index in range(max(MIN_ROUNDS, math.ceil(seconds / (count * pair)))):
        for version in reversed(versions) if index % 2 else versions:
            times[version].append(version.time(case, count))
    ratios = [old / new for old, new in zip(*times.values(), strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    name = "`dinov2`, ViT-S/14" if case == VIT_S else f"`{case}`, tiny"
    milliseconds = [f"{1000 * statistics.median(x):,.0f}" for x in times.values()]
    return [name, *milliseconds, f"{middle:.2f}×", f"{low:.2f} to {high:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--baseline", type=Path, required=True, help="the folder that holds its tilefuse/")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--seconds", type=float, default=7, help="the least time per case")
    parser.add_argument("--keep-pages", action="store_true", help="malloc keeps freed pages, in both")
    parser.add_argument("--markdown", type=Path, help="also write the table to this file")
    arguments = parser.parse_args()
    site = arguments.baseline.resolve()
    if not (site / "tilefuse" / "__init__.py").is_file():
        parser.error(f"{site} has no package tilefuse: install the release there with pip's --target")

    malloc = KEEP_PAGES if arguments.keep_pages else {}
    with contextlib.closing(Version(site, malloc)) as old, contextlib.closing(Version(None, malloc)) as new:
        found, _ = old.read(), new.read()
        if Path(found) != (site / "tilefuse").resolve():
            raise SystemExit(f"the baseline's process imported {found}, not the tilefuse in {site}")
        rows = [compare([old, new], case, arguments.seconds) for case in arguments.cases]
    text = table(["step", "baseline, ms", "now, ms", "speed-up", "its quartiles"], rows)
    print(text)
    if arguments.markdown:
        arguments.markdown.write_text(text + "\n")


if __name__ == "__main__":
    main()
