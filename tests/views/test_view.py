"""View's random parameters, its outputs and its errors."""

import pytest
import torch
from scipy.stats import chisquare, ks_2samp, kstest
from torchvision.transforms import InterpolationMode, v2

import tilefuse
from tilefuse.views import MEAN, STD, View, center_view

COUNT = 3000
MIN_P_VALUE = 1e-3
RAW = {"mean": (0, 0, 0), "std": (1, 1, 1)}
EVERYTHING = View(6, jitter=0.8, grey=0.2, blur=0.5, solarize=0.2)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=seeded())


def drawn(view, height=8, width=8, sizes=None):
    return view.draw(torch.zeros(1, 3, height, width), seeded(), sizes, COUNT)


def torchvision_draws(transform, height=8, width=8):
    torch.manual_seed(0)
    return [transform.make_params([torch.empty(3, height, width)]) for _ in range(COUNT)]


@pytest.mark.parametrize(
    ("height", "width", "scale"),
    [(32, 32, (0.08, 1)), (5, 4, (0.01, 0.4)), (30, 100, (0.3, 1)), (90, 21, (0.2, 1))],
    ids=["square", "tiny", "wide, often falling back", "tall, often falling back"],
)
def test_the_box_distribution_matches_torchvision(height, width, scale):
    ours = drawn(View(4, scale=scale), height, width).boxes
    boxes = torchvision_draws(v2.RandomResizedCrop(4, scale), height, width)
    theirs = torch.tensor([[box[key] for key in ("top", "left", "height", "width")] for box in boxes])

    def measures(boxes):
        top, left, down, across = boxes.float().T
        return top, left, down, across, down * across, across / down, top + down, left + across, top * left

    for a, b in zip(measures(ours), measures(theirs), strict=True):
        assert ks_2samp(a, b, method="asymp").pvalue > MIN_P_VALUE
    assert torch.equal(ours, ours.round())
    assert ours.min() == 0
    assert (ours[:, :2] + ours[:, 2:]).amax(0).tolist() == [height, width]


@pytest.mark.parametrize(("height", "width"), [(10, 47), (47, 10), (9, 10), (1, 1)])
def test_the_fallback_box_matches_torchvision(height, width):
    box = v2.RandomResizedCrop(4, (3, 4)).make_params([torch.empty(3, height, width)])
    expected = [box[key] for key in ("top", "left", "height", "width")]
    assert drawn(View(4, scale=(3, 4)), height, width).boxes.unique(dim=0).tolist() == [expected]


def test_a_resized_image_is_cropped_in_its_original_proportions():
    resized = drawn(View(4), 20, 20, sizes=torch.tensor([[30, 100]])).boxes
    torch.testing.assert_close(resized * torch.tensor([1.5, 5, 1.5, 5]), drawn(View(4), 30, 100).boxes)


def test_the_jitter_distribution_matches_torchvision():
    ours = drawn(View(4, jitter=1, brightness=0.4, contrast=1.5, saturation=0.2, hue=0.1))
    theirs = torchvision_draws(v2.ColorJitter(0.4, 1.5, 0.2, 0.1))
    for factors, name in zip(ours.factors.T, ("brightness", "contrast", "saturation", "hue"), strict=True):
        assert ks_2samp(factors, [x[f"{name}_factor"] for x in theirs], method="asymp").pvalue > MIN_P_VALUE
    orders, counts = ours.order.unique(dim=0, return_counts=True)
    assert len(orders) == 24
    assert chisquare(counts).pvalue > MIN_P_VALUE


def test_each_step_has_its_own_probability_and_all_are_independent():
    draws = drawn(View(4, flip=0.4, jitter=0.8, grey=0.2, blur=0.6, solarize=0.1, sigma=(0.5, 3)))
    jittered = (draws.factors != torch.tensor([1, 1, 1, 0])).any(1)
    steps = torch.stack([draws.flip, jittered, draws.grey, draws.sigma > 0, draws.solarize]).float()
    torch.testing.assert_close(steps.mean(1), torch.tensor([0.4, 0.8, 0.2, 0.6, 0.1]), atol=0.03, rtol=0)
    columns = torch.cat([steps, draws.factors.T, draws.order.T[:1], draws.boxes.T[2:3]])
    assert (columns.corrcoef() - torch.eye(len(columns))).abs().max() < 4 / COUNT**0.5
    assert kstest(draws.sigma[draws.sigma > 0], "uniform", (0.5, 2.5)).pvalue > MIN_P_VALUE


def test_views_use_only_their_generator():
    pixels, state = noise(1, 3, 9, 9).expand(4, -1, -1, -1), torch.get_rng_state()
    views = EVERYTHING(pixels, seeded(1), copies=2)
    assert torch.equal(state, torch.get_rng_state())
    assert len(views.unique(dim=0)) == 8
    assert torch.equal(views, EVERYTHING(pixels, seeded(1), copies=2))
    assert not torch.equal(views, EVERYTHING(pixels, seeded(2), copies=2))


def test_a_view_with_no_randomness_only_copies_and_normalises(device):
    pixels = noise(3, 3, 7, 7).to(device)
    views = View(7, scale=(1, 1), ratio=(1, 1), flip=0)(pixels, seeded(), copies=2)
    torch.testing.assert_close(views, v2.functional.normalize(pixels / 255, MEAN, STD).repeat(2, 1, 1, 1))


def test_no_value_is_read_back_from_the_device():
    pixels = torch.empty(2, 3, 9, 9, dtype=torch.uint8, device="meta")  # reading a value would raise
    sizes = torch.empty(2, 2, dtype=torch.int64, device="meta")
    assert EVERYTHING(pixels, seeded(), sizes, copies=3).shape == (6, 3, 6, 6)
    assert center_view(pixels, sizes, 4).shape == (2, 3, 4, 4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("generator_device", ["cpu", "cuda"])
def test_nothing_synchronises_with_the_gpu(generator_device):
    pixels, sizes = noise(2, 3, 9, 9).cuda(), torch.tensor([[9, 9], [20, 30]]).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert EVERYTHING(pixels, torch.Generator(generator_device), sizes).is_cuda
        assert center_view(pixels, None, 4).is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_autocast_and_the_default_dtype_change_nothing(backend):
    pixels = noise(4, 3, 9, 9)
    with tilefuse.backend(backend):
        expected = EVERYTHING(pixels, seeded()), center_view(pixels, None, 5)
        torch.set_default_dtype(torch.float64)
        try:
            with torch.autocast("cpu"):
                views = EVERYTHING(pixels, seeded()), center_view(pixels, None, 5)
        finally:
            torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(views, expected, atol=0, rtol=0)


@pytest.mark.usefixtures("unforced")
def test_a_gradient_reaches_float_pixels():
    pixels = torch.rand(2, 3, 4, 4, dtype=torch.float64, generator=seeded(), requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: EVERYTHING(x, seeded(), copies=3), pixels, fast_mode=True)


def test_an_empty_batch_has_no_views():
    assert EVERYTHING(noise(0, 3, 5, 5), seeded(), copies=2).shape == (0, 3, 6, 6)


@pytest.mark.parametrize(("height", "width", "crop"), [(40, 57, 0.875), (61, 30, 1.0), (9, 12, 0.9)])
def test_the_center_view_is_a_resize_and_a_center_crop(device, height, width, crop):
    pixels = noise(2, 3, height, width).to(device)
    resized = v2.functional.resize(pixels / 255, [int(20 / crop)], InterpolationMode.BICUBIC)
    expected = v2.functional.center_crop(resized, [20]).clamp(0, 1)
    inner = (..., slice(3, -3), slice(3, -3))  # at its edges our filter stops at the box
    views = center_view(pixels, None, 20, crop=crop, **RAW)
    torch.testing.assert_close(views[inner], expected[inner], atol=2e-5, rtol=0)


def test_the_center_view_restores_the_original_aspect_ratio():
    y, x = torch.meshgrid(torch.linspace(0, 1, 60), torch.linspace(0, 1, 150), indexing="ij")
    original = torch.stack([x, y, x * y])[None]
    views = center_view(v2.functional.resize(original, [48, 48]), torch.tensor([[60, 150]]), 16, **RAW)
    torch.testing.assert_close(views, center_view(original, None, 16, **RAW), atol=1 / 255, rtol=0)


@pytest.mark.parametrize(
    "option",
    [
        {"size": 0},
        {"scale": (0, 1)},
        {"scale": 0.5},
        {"ratio": (2, 1)},
        {"sigma": (1, torch.inf)},
        {"interpolation": "nearest"},
        {"flip": 1.5},
        {"grey": torch.nan},
        {"brightness": -0.1},
        {"contrast": (0.6, 1.4)},
        {"hue": 0.6},
        {"mean": (0.5,)},
        {"std": (1, 0, 1)},
    ],
    ids=str,
)
def test_an_invalid_option_raises(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} must be"):
        View(**{"size": 8} | option)


@pytest.mark.parametrize(
    ("argument", "error"),
    [
        ({"pixels": noise(2, 1, 4, 4)}, ValueError),
        ({"pixels": noise(2, 4, 4, 3)}, ValueError),
        ({"pixels": noise(2, 3, 0, 4)}, ValueError),
        ({"pixels": noise(2, 3, 4, 4).long()}, TypeError),
        ({"pixels": noise(2, 3, 4, 4).float()}, ValueError),
        ({"pixels": noise(2, 3, 4, 4) / 128 - 1}, ValueError),
        ({"sizes": torch.ones(3, 2)}, ValueError),
        ({"sizes": torch.zeros(2, 2)}, ValueError),
        ({"copies": 0}, ValueError),
        ({"dtype": torch.uint8}, TypeError),
    ],
)
def test_an_invalid_argument_raises(argument, error):
    with pytest.raises(error, match=f"^{next(iter(argument))} must"):
        EVERYTHING(**{"pixels": noise(2, 3, 4, 4), "generator": seeded()} | argument)


def test_a_center_crop_beyond_the_image_is_refused():
    with pytest.raises(ValueError, match="crop must be above 0 and at most 1"):
        center_view(noise(2, 3, 4, 4), None, 4, crop=1.2)
