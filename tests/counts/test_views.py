"""GPU counts of the papers' augmentations, from the uint8 batch to the encoder's input."""

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.counts.recorder import count
from tests.methods.small import build
from tilefuse.backends.tuning.designs import forced_design
from tilefuse.methods import settings_for
from tilefuse.views import View

DRAW = ["aten._to_copy", "draw_views._draw_kernel"]  # the copy is of a CPU generator's numbers
RENDER = ["render_views._prepare_kernel", "render_views._render_kernel"]
PAPER = "crop_scale", "color", "blur", "local_scale", "local_size", "local_crops", "image_size"


def batch_of(size):
    pixels = torch.empty(size, 256, 256, 3, dtype=torch.uint8, device="meta").permute(0, 3, 1, 2)
    return pixels, torch.empty(size, 2, dtype=torch.int64, device="meta")


def counted(name, batch_size, dtype):
    """Returns the counts, the bytes of the input pixels, and the bytes of the views."""
    paper = vars(settings_for(name, "paper"))
    method = build(name, **{key: paper[key] for key in PAPER if key in paper})
    method.view_dtype, batch, views = dtype, batch_of(batch_size), []
    counts = count(lambda: views.extend(method.views(batch, torch.Generator())))
    assert {x.dtype for x in views} == {dtype}
    return counts, batch[0].nbytes, sum(x.nbytes for x in views)


def names(counts):
    return [x.name for x in counts.recorded]


@pytest.mark.parametrize(
    ("name", "batch_size", "launches"),
    [("simclr", 256, DRAW + RENDER), ("dino", 64, [DRAW[0], *DRAW, DRAW[1], *RENDER, *DRAW, *RENDER])],
)
def test_half_precision_views_take_two_launches_per_size_and_a_cache_as_large_as_the_views(
    name, batch_size, launches
):
    counts, pixels, views = counted(name, batch_size, torch.bfloat16)
    sizes = launches.count(RENDER[0])
    assert names(counts) == launches
    assert counts.bytes <= 1.01 * (sizes * pixels + 3 * views)
    assert counts.peak_bytes <= 2.01 * views
    assert counts.flops <= 500 * views / 2  # 500 per element of the views


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_recomputing_reads_the_pixels_twice_and_needs_no_scratch(dtype):
    with forced_design("recompute"):
        counts, pixels, views = counted("simclr", 256, dtype)
    assert names(counts) == DRAW + RENDER
    assert counts.bytes <= 1.01 * (2 * pixels + views)
    assert counts.peak_bytes <= 1.01 * views


@pytest.mark.parametrize(("batch_size", "dtype"), [(256, torch.float32), (1024, torch.bfloat16)], ids=str)
def test_there_is_no_cache_for_float32_or_past_the_memory_budget(batch_size, dtype):
    counts, _, views = counted("simclr", batch_size, dtype)
    assert counts.peak_bytes <= 1.01 * views


def test_a_crop_alone_takes_one_launch():
    pixels, _ = batch_of(256)
    assert names(count(lambda: View(224)(pixels, torch.Generator()))) == DRAW + RENDER[1:]
