"""The kernel that samples augmentation parameters matches the reference, given the same random numbers."""

import dataclasses
from unittest import mock

import pytest
import torch

import tilefuse
from tilefuse.views import View, cat_views

pytestmark = pytest.mark.per_backend

EVERYTHING = View(6, jitter=0.8, contrast=1.5, grey=0.2, blur=0.5, solarize=0.3)
SIZES = torch.tensor([[375, 500], [7, 9], [4000, 3000], [1, 900], [1, 1]])


def seeded():
    return torch.Generator().manual_seed(0)


def check_draws(view, pixels, sizes, copies):
    draws = view.draw(pixels, seeded(), sizes, copies)
    with tilefuse.backend("reference"):
        expected = view.draw(pixels.cpu(), seeded(), None if sizes is None else sizes.cpu(), copies)
    torch.testing.assert_close(draws._asdict(), expected._asdict(), atol=0, rtol=0, check_device=False)


@pytest.mark.only_on("triton")
@pytest.mark.parametrize(
    "view",
    [EVERYTHING, View(6, scale=(0.9, 1.2), ratio=(1, 2), flip=1, jitter=1), View(6, scale=(3, 4), flip=0)],
    ids=["usual", "often falling back", "always falling back"],
)
@pytest.mark.parametrize("sizes", [None, SIZES, SIZES.T.float().contiguous().T], ids=["none", "int", "float"])
def test_the_draws_match_the_reference(device, view, sizes):
    pixels = torch.zeros(5, 3, 20, 31, dtype=torch.uint8, device=device)
    check_draws(view, pixels, None if sizes is None else sizes.to(device), copies=15)


@pytest.mark.only_on("triton")
@pytest.mark.parametrize("number", [0, 0.5, 1 - 2**-24])
def test_equal_and_extreme_random_numbers_give_the_references_draws(device, number):
    pixels = torch.zeros(5, 3, 8, 8, dtype=torch.uint8, device=device)
    with mock.patch.object(torch, "rand", lambda shape, **_: torch.full(shape, float(number))):
        check_draws(EVERYTHING, pixels, SIZES, copies=1)


@pytest.mark.parametrize("size", [0, torch.nan])
def test_bad_sizes_on_the_host_are_refused(device, size):
    pixels = torch.zeros(2, 3, 8, 8, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match="sizes must hold heights and widths of at least 1"):
        EVERYTHING.draw(pixels, seeded(), torch.tensor([[8, 8], [8, size]]), 1)


@pytest.mark.parametrize("change", [{"blur": 1, "solarize": 1}, {"mean": (0, 0, 0)}], ids=str)
def test_cat_views_equals_concatenating_each_view(device, change):
    pixels = torch.randint(256, (2, 3, 9, 9), dtype=torch.uint8).to(device)
    views = View(6, jitter=1), dataclasses.replace(View(6, jitter=1), **change)
    generator = seeded()
    expected = torch.cat([view(pixels, generator, SIZES[:2]) for view in views])
    torch.testing.assert_close(cat_views(views, pixels, seeded(), SIZES[:2]), expected, atol=1e-6, rtol=0)


@pytest.mark.only_on("triton")
def test_the_fake_implementation_matches_the_operator(device):
    uniforms = [torch.rand(4, 36, device=device), torch.rand(2, 36, device=device)]
    arguments = uniforms, SIZES[:2].to(device), 8, 9, [0.5] * 38, "triton"
    torch.library.opcheck(torch.ops.tilefuse.draw_views, arguments, test_utils="test_faketensor")
