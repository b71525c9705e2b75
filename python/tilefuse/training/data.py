"""A run's images: their batches, each step's random numbers, and what run.json records of them."""

import contextlib
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilefuse.data import Images, ordered_batches, steps_per_epoch, training_batches
from tilefuse.data.cache import with_cache
from tilefuse.data.images import random_indices
from tilefuse.data.opening import source_name
from tilefuse.methods.base import Batch
from tilefuse.training.config import RunConfig
from tilefuse.training.distributed import DistributedContext
from tilefuse.utils.errors import WorkerDiedError
from tilefuse.utils.printing import printable

_READABILITY_SAMPLE = 256
DECODE_SCALE = 1.5  # files are decoded at this multiple of image_size, so that crops keep their detail


class TrainingData:
    def __init__(
        self, data: Any, config: RunConfig, distributed: DistributedContext, stored: dict[str, Any] | None
    ) -> None:
        """`stored` is the `record` of a run to resume, whose data this must be."""
        self.seed, self.distributed = config.seed, distributed
        self.images = distributed.on_all(lambda: config.settings.open(data))
        self.record = distributed.on_all(lambda: _describe(data, self.images, config.settings.image_size))
        if not stored:
            distributed.on_all(lambda: _check_readable(self.images))
        if len(set(distributed.all_gather(self.record["fingerprint"]))) > 1:
            raise ValueError("the ranks have different data: every machine needs the same files")
        if stored:
            _check_same_data(stored, self.record)
            self.record["side"] = stored["side"]
        self.batch_size = min(config.settings.batch_size, len(self.images))  # over all ranks
        self.steps_per_epoch = steps_per_epoch(self.images, self.batch_size)
        self.unreadable: dict[str, str] = {}  # name -> reason, over all ranks and resumes
        self.targets: torch.Tensor | None = None  # (N, D), from `Method.precompute`
        self.worker_died = False

    def use_cache(self, folder: Path, say: Callable[[str], None]) -> None:
        """Keeps the decoded pixels in `folder`. Raises ValueError if there is no room for them."""
        self.images = with_cache(self.images, self.record["side"], folder, say)

    def batches(
        self, start: int, workers: int | None
    ) -> Generator[tuple[Batch, torch.Generator], None, None]:
        """This rank's batches from step `start` on, on its device. Seeds the generators for each step."""
        distributed = self.distributed
        generator, step = torch.Generator(distributed.device), start
        while True:
            batches: Any = training_batches(
                self.images,
                self.batch_size,
                side=self.record["side"],
                seed=self.seed,
                start=step,
                rank=distributed.rank,
                ranks=distributed.world_size,
                workers=0 if self.worker_died else workers,
                device=distributed.device,
                with_indices=True,
            )
            # Without its workers this rank reads by itself, until all the ranks can stop at one step.
            with contextlib.suppress(WorkerDiedError), contextlib.closing(batches):
                for *batch, indices in batches:
                    self._seed_step(step, generator)
                    if self.targets is not None:
                        batch.append(self._to_device(self.targets[indices]))
                    yield tuple(batch), generator
                    step += 1
                return
            self.worker_died = True

    def sample(self, count: int) -> tuple[Batch, torch.Generator]:
        """One batch for the method's pictures."""
        device = self.distributed.device
        batch = next(
            training_batches(self.images, count, side=self.record["side"], seed=self.seed, workers=0)
        )
        return tuple(x.to(device) for x in batch), torch.Generator(device).manual_seed(self.seed)

    def gather_unreadable(self) -> None:
        for found in self.distributed.all_gather(dict(self.images.unreadable)):
            self.unreadable |= found

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        device = self.distributed.device
        return (
            tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
        )

    def _seed_step(self, step: int, generator: torch.Generator) -> None:
        """The seeds depend on (seed, step, rank) alone, so a checkpoint needs no generator's state."""
        sequence = np.random.SeedSequence([self.seed, step, self.distributed.rank])
        for_views, for_dropout = sequence.generate_state(2, np.uint64).tolist()
        generator.manual_seed(for_views)
        torch.default_generator.manual_seed(for_dropout)
        if generator.device.type != "cpu":
            torch.get_device_module(generator.device).manual_seed(for_dropout)


def _describe(data: Any, images: Images, image_size: int) -> dict[str, Any]:
    return {
        "source": source_name(data),
        "images": len(images),
        "fingerprint": images.fingerprint(),
        "side": _decoded_side(images, image_size),
    }


def _check_readable(images: Images) -> None:
    """Refuses data that is mostly unreadable. `_decoded_side` has read 16 images, and would have met one."""
    if not images.unreadable:
        return
    sample = images.subset(random_indices(len(images), _READABILITY_SAMPLE, seed=0))
    readable = sum(len(indices) for *_, indices in ordered_batches(sample, 64, side=1, workers=0))
    if 2 * readable < len(sample):
        name, reason = next(iter(images.unreadable.items()))
        raise ValueError(
            f"most of the images are unreadable: {len(sample) - readable} of the {len(sample)} tried, "
            + printable(f"such as {name} ({reason})")
        )


def _check_same_data(before: dict[str, Any], now: dict[str, Any]) -> None:
    if before["fingerprint"] != now["fingerprint"]:
        count = now["images"] if before["images"] != now["images"] else "as many, but not the same"
        raise ValueError(
            f"cannot resume: the data has changed. The run had {before['images']} images from "
            f"{before['source']}, and {now['source']} has {count}"
        )


def _decoded_side(images: Images, image_size: int) -> int:
    """Files are decoded to side×side. Small files that all have one size are not enlarged."""
    _, sizes = next(training_batches(images, 16, side=1, seed=0, workers=0))
    largest = round(DECODE_SCALE * image_size)
    return min(int(sizes.max()), largest) if (sizes == sizes[0]).all() else largest
