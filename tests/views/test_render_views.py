"""The rendering kernels and their reference, given already sampled parameters."""

import dataclasses
import itertools

import pytest
import torch

import tilefuse
from tests.support.calls import Launches
from tests.support.interpreter import INTERPRETED
from tests.views.oracle import torchvision_views
from tilefuse.backends.tuning.designs import forced_design
from tilefuse.ops.render_views import render_views
from tilefuse.reference.render_views import Draws
from tilefuse.views import View

# A float32 coordinate near 50 has an error of 2e-6, and adjacent noise pixels differ by up to 1. The jitter's
# three factors amplify that error by up to 5.8, and the normalisation by 4.5.
TOLERANCE = {"atol": 1e-4, "rtol": 0}
ALL_STEPS = {"jitter": 0.8, "brightness": 0.8, "contrast": 0.8, "saturation": 0.8, "hue": 0.5}
ALL_STEPS |= {"grey": 0.2, "blur": 0.5, "solarize": 0.3}


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def drawn(view, pixels, copies=1, sizes=None):
    with tilefuse.backend("reference"):  # a forced back end may not run on these pixels' device
        return view.draw(pixels, torch.Generator().manual_seed(1), sizes, copies)


def rendered(pixels, draws, view, dtype=None):
    return render_views(pixels, draws, view.size, view.interpolation, view.mean, view.std, dtype=dtype)


def on(device, draws):
    return Draws(*(field.to(device) for field in draws))


def check_with_torchvision(pixels, draws, view, device):
    expected = torchvision_views(pixels, draws, view).float()
    pixels, draws = pixels.to(device), on(device, draws)
    views = rendered(pixels, draws, view)
    assert views.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(views.cpu(), expected, **TOLERANCE)
    with tilefuse.backend("reference"):
        torch.testing.assert_close(rendered(pixels, draws, view).cpu(), expected, **TOLERANCE)


def check_with_reference(pixels, draws, view):
    with tilefuse.backend("reference"):
        expected = rendered(pixels, draws, view)
    views = rendered(pixels, draws, view)
    torch.testing.assert_close(views, expected, **TOLERANCE)
    return views


def check_rounded(pixels, draws, view, dtype):
    """Allows half an ulp of `dtype`, plus the error of the steps before the rounding."""
    with tilefuse.backend("reference"):
        expected = rendered(pixels, draws, view)
    views = rendered(pixels, draws, view, dtype)
    assert views.dtype == dtype
    assert views.is_contiguous(memory_format=torch.channels_last)
    error = TOLERANCE["atol"]
    if dtype != torch.float32 and tilefuse.backends.forced() == "triton":
        error += 2**-17 * 5.8 * 4.5  # the cache's 16 bits
        if dtype == torch.bfloat16:  # a blur rounds its pixels and its weights to float16, along each axis
            error = error + (draws.sigma > 0)[:, None, None, None] * 2 * (2**-12 + 2**-11) * 4.5
    excess = (views - expected).abs() - torch.finfo(dtype).eps / 2 * expected.abs() - error
    assert excess.max() <= 0


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    ("height", "width", "size"), [(32, 32, 32), (37, 45, 7), (9, 20, 35), (1, 1, 3), (6, 5, 1), (50, 3, 18)]
)
def test_each_view_matches_torchvision(device, interpolation, height, width, size):
    pixels, view = (
        noise(2 if INTERPRETED else 5, 3, height, width),
        View(size, interpolation=interpolation, **ALL_STEPS),
    )
    check_with_torchvision(pixels, drawn(view, pixels, copies=1 if INTERPRETED else 3), view, device)


def test_every_jitter_order_matches_torchvision_on_saturated_and_grey_colours(device):
    pixels = (noise(24, 3, 5, 5) % 3 * 127.5).byte()
    view = View(
        5, scale=(1, 1), ratio=(1, 1), mean=(0.1, -0.2, 0.7), std=(1, 2, 0.5), **ALL_STEPS | {"jitter": 1}
    )
    draws = drawn(view, pixels)._replace(order=torch.tensor(list(itertools.permutations(range(4)))))
    check_with_torchvision(pixels, draws, view, device)


@pytest.mark.parametrize("step", ["jitter", "grey", "blur", "solarize"])
def test_the_reference_skips_only_steps_with_probability_zero(step):
    pixels, view = noise(4, 3, 8, 8), View(6, **{step: 1})
    with tilefuse.backend("reference"):
        views = view(pixels, torch.Generator().manual_seed(1))
    torch.testing.assert_close(
        views, torchvision_views(pixels, drawn(view, pixels), view).float(), **TOLERANCE
    )


@pytest.mark.parametrize("steps", [{}, {"jitter": 1}, {"blur": 1}, {"grey": 1, "solarize": 1}], ids=str)
def test_the_kernel_skips_only_steps_with_probability_zero(device, steps):
    pixels, view = noise(2, 3, 8, 8), View(6, **steps)
    draws = drawn(view, pixels)
    views = view.render(pixels.to(device), on(device, draws))
    torch.testing.assert_close(views.cpu(), torchvision_views(pixels, draws, view).float(), **TOLERANCE)


@pytest.mark.parametrize(
    ("size", "sigma"), [(40, 2.7), (17, 1e3), pytest.param(45, 8.0, marks=pytest.mark.big)]
)
def test_a_wide_blur_matches_torchvision(device, size, sigma):
    pixels, view = noise(1, 3, 9, 9), View(size, blur=1, sigma=(sigma, sigma))
    check_with_torchvision(pixels, drawn(view, pixels), view, device)


@pytest.mark.big
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_views_of_many_tiles_agree_with_the_reference(device, dtype):
    pixels = torch.nn.functional.interpolate(noise(4, 3, 32, 32) / 255, 256, mode="bilinear")
    pixels, view = (255 * pixels).byte().to(device), View(224, interpolation="bicubic", **ALL_STEPS)
    check_rounded(pixels, drawn(view, pixels, copies=3), view, dtype)


@pytest.mark.parametrize("design", ["cache", "recompute"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_views_are_the_float32_ones_rounded(device, dtype, design):
    pixels, view = noise(2, 3, 30, 20).to(device), View(35, **ALL_STEPS)
    draws = drawn(view, pixels, copies=1 if INTERPRETED else 12)
    draws.sigma[:2] = torch.tensor([0, 1.9])
    with forced_design(design):
        check_rounded(pixels, draws, view, dtype)


@forced_design("cache")
def test_half_precision_views_take_the_jitter_in_any_order(device):
    pixels, view = noise(24, 3, 5, 5).to(device), View(5, **ALL_STEPS | {"jitter": 1, "blur": 0})
    orders = torch.tensor(list(itertools.permutations(range(4))), device=device)
    check_rounded(pixels, drawn(view, pixels)._replace(order=orders), view, torch.float16)


@pytest.mark.only_on("triton")
def test_one_nan_fills_its_view_as_in_the_reference(device):
    pixels, view = noise(3, 3, 6, 6).to(device) / 255, View(33, scale=(1, 1), ratio=(1, 1))
    draws = drawn(dataclasses.replace(view, jitter=1), pixels)
    pixels[0, 1, 0, 0] = draws.factors[1, 0] = torch.nan
    assert rendered(pixels, draws, view).isnan().flatten(1).float().mean(1).tolist() == [1, 1, 0]
    assert view.render(pixels[:1], drawn(view, noise(1, 3, 6, 6).to(device))).isnan().all()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_any_dtype_and_layout_gives_the_same_views(device, dtype):
    pixels = noise(2, 3, 6, 7) if INTERPRETED else noise(3, 3, 11, 23)
    view = View(7 if INTERPRETED else 9, **ALL_STEPS | {"blur": 0 if INTERPRETED else 0.5})
    copies = 1 if INTERPRETED else 2
    pixels = pixels if dtype == torch.uint8 else (pixels / 255).to(dtype)
    check_with_torchvision(pixels, drawn(view, pixels, copies), view, device)

    pixels = pixels.to(device)
    draws = drawn(view, pixels, copies)
    spaced = Draws(*(torch.stack([field, field], dim=-1)[..., 1] for field in draws))
    layouts = [
        pixels.contiguous(memory_format=torch.channels_last),
        pixels.mT.contiguous().mT,
        torch.stack([pixels, pixels], dim=-1)[..., 1],
        torch.cat([pixels, pixels[:, :1]], dim=1).contiguous(memory_format=torch.channels_last)[:, :3],
        pixels[:1, :1].expand_as(pixels),
    ]
    for layout in layouts:
        expected = rendered(layout.contiguous(), draws, view)
        torch.testing.assert_close(rendered(layout, spaced, view), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_fractional_boxes_agree_with_the_reference(device, interpolation):
    pixels, view = noise(4, 3, 24, 24).to(device), View(17, interpolation=interpolation, **ALL_STEPS)
    sizes = torch.tensor([[375, 500], [7, 9], [4000, 3000], [1, 900]])
    check_with_reference(pixels, drawn(view, pixels, copies=1 if INTERPRETED else 8, sizes=sizes), view)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_no_box_or_sigma_reads_beyond_the_image(device, interpolation):
    extremes = torch.tensor([torch.nan, torch.inf, -torch.inf, -3, 0, 1e-40, 2.5, 6, 7, 3e38])
    spans = torch.cartesian_prod(extremes, extremes)
    boxes = torch.stack([spans, spans.roll(37, 0)], dim=2).flatten(1)
    framed = torch.full((3, 5, 16, 17), torch.nan, device=device)
    pixels = framed[1:2, 1:4, 5:11, 5:12].copy_(noise(1, 3, 6, 7) / 255)
    draws = Draws.only_crop(boxes)._replace(sigma=extremes.repeat(10))
    draws = Draws(*(field[:: 7 if INTERPRETED else 1].to(device) for field in draws))
    view = View(5, interpolation=interpolation)
    assert check_with_reference(pixels, draws, view).isfinite().all()
    check_with_reference(noise(1, 3, 6, 7).to(device), draws, view)


def test_the_kernel_ignores_an_out_of_range_jitter_index(device):
    pixels, view = noise(2, 3, 4, 4).to(device), View(4, jitter=1)
    draws = drawn(view, pixels)
    unknown = draws._replace(order=torch.tensor([-1, 4, 2**40, -(2**63)], device=device).expand(2, 4))
    neutral = draws._replace(factors=Draws.only_crop(draws.boxes).factors)
    assert torch.equal(rendered(pixels, unknown, view), rendered(pixels, neutral, view))


@pytest.mark.parametrize(("size", "dtype"), [(7, None), (20, None), (7, torch.bfloat16)], ids=str)
@forced_design("cache")
def test_nan_pixels_affect_only_their_own_views(device, size, dtype):
    pixels, view = noise(2, 3, 9, 9).to(device) / 255, View(size, **ALL_STEPS)
    draws = drawn(view, pixels, copies=3 if INTERPRETED else 12)
    clean = rendered(pixels, draws, view, dtype)
    pixels[0] = torch.nan
    views = rendered(pixels, draws, view, dtype)
    assert views[0::2].isnan().all()
    assert torch.equal(views[1::2], clean[1::2])


@pytest.mark.only_on("native")
def test_the_result_is_bitwise_independent_of_the_thread_count(target):
    pixels, view = noise(33, 3, 20, 20), View(30, **ALL_STEPS)
    draws, threads = drawn(view, pixels, copies=3), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = rendered(pixels, draws, view)
        torch.set_num_threads(3)
        assert torch.equal(check_with_reference(pixels, draws, view), alone)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.unpoisoned
@pytest.mark.parametrize(
    "strides",
    [(2**31 + 8, 16, 4, 1), (16, 2**30, 4, 1), (12, 4, 715827883, 1), (12, 4, 1, 715827883)],
)
def test_offsets_beyond_int32_are_read_correctly(device, strides):
    pixels, view = noise(2, 3, 4, 4).to(device), View(4, scale=(1, 1), ratio=(1, 1), **ALL_STEPS)
    strided = torch.empty(2**31 + 64, dtype=torch.uint8, device=device).as_strided(pixels.shape, strides)
    draws = drawn(view, pixels)
    assert torch.equal(rendered(strided.copy_(pixels), draws, view), rendered(pixels, draws, view))


@pytest.mark.usefixtures("unforced")
def test_the_kernel_runs_unless_another_back_end_or_a_gradient_is_asked_for():
    def launches(pixels):
        with Launches() as seen:
            View(4)(pixels, torch.Generator())
        return seen.backends

    pixels = noise(2, 3, 4, 4)
    assert launches(pixels) == launches(pixels / 255) == ["native"]
    assert launches(pixels.double() / 255) == launches((pixels / 255).requires_grad_()) == []
    with tilefuse.backend("reference"):
        assert launches(pixels) == []
    with tilefuse.backend("triton"):  # which draws and renders, if it can run
        assert launches(pixels) == (["triton"] * 2 if INTERPRETED else [])
        assert launches(pixels.double() / 255) == []


@pytest.mark.above_kernels
def test_rendering_compiles_to_one_graph(device):
    pixels, view = noise(1, 3, 4, 4).to(device), View(3, **ALL_STEPS)
    draws, compiled = drawn(view, pixels), torch.compile(view.render, fullgraph=True, backend="aot_eager")
    expected = view.render(pixels, draws, dtype=torch.bfloat16)
    assert torch.equal(compiled(pixels, draws, dtype=torch.bfloat16), expected)


@pytest.mark.usefixtures("unforced")
def test_the_fake_implementation_matches_the_operator():
    pixels = noise(2, 3, 4, 5)
    arguments = pixels, list(drawn(View(3), pixels, copies=2)), 3, True, [0.0] * 3, [1.0] * 3
    arguments += torch.bfloat16, True, True, "native"
    torch.library.opcheck(torch.ops.tilefuse.render_views, arguments, test_utils="test_faketensor")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"flip": torch.zeros(3, dtype=torch.bool)}, ValueError, r"flip must have shape \(N=2\)"),
        ({"boxes": torch.zeros(2, 4, dtype=torch.int64)}, TypeError, "boxes must be torch.float32"),
        ({"sigma": torch.zeros(2, device="meta")}, ValueError, "sigma is on meta"),
        (Draws.only_crop(torch.ones(3, 4))._asdict(), ValueError, "3 views must be a whole number of copies"),
    ],
)
def test_invalid_draws_raise(change, error, message):
    pixels = noise(2, 3, 4, 4)
    with pytest.raises(error, match=message):
        rendered(pixels, drawn(View(4), pixels)._replace(**change), View(4))
