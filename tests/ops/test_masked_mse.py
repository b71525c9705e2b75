import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from tests.support.accuracy import (
    assert_accurate,
    assert_same_bits,
    dtypes,
    each_dtype,
    each_shape,
    label,
)
from tests.support.calls import Launches, saved_bytes
from tilefuse.check import Call, masked_mse_call

each_target_kind = pytest.mark.parametrize("norm_pix", [False, True], ids=["pixels", "norm_pix"])


@each_target_kind
@each_shape(  # batch, channels, grid, patch
    small=[(1, 3, (1, 1), 1), (2, 1, (3, 1), 5), (3, 2, (2, 5), 2), (1, 5, (1, 2), 7)],
    big=[(4, 3, (14, 14), 16), (130, 3, (8, 8), 4), (2, 3, (3, 2), 14), (2, 4, (2, 3), 32)],
)
def test_sizes(device, shape, dtype, norm_pix):
    assert_accurate(masked_mse_call(*shape, norm_pix=norm_pix).to(device, dtype))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_images_of_64_by_96(device, channels):
    assert_accurate(masked_mse_call(1, channels, (4, 6), 16, norm_pix=True).to(device))


@each_target_kind
@each_dtype
def test_nothing_hidden_gives_zero(device, dtype, norm_pix):
    call = masked_mse_call(mask=torch.zeros(3, 6, dtype=torch.bool), norm_pix=norm_pix)
    for name, result in call.to(device, dtype).results().items():
        assert not result.any(), f"{name} is {result}"


@each_target_kind
def test_visible_patches_never_reach_a_result(device, norm_pix):
    call = masked_mse_call(mask=(torch.arange(6) < 3).repeat(3, 1), norm_pix=norm_pix).to(device)
    expected = call.results()
    call.arguments["prediction"][:, 3:] = torch.nan
    call.arguments["images"][:, :, 3:] = torch.inf
    assert_same_bits(call.results(), expected)
    assert not expected["gradient of prediction"][:, 3:].any()


@pytest.mark.parametrize(("mean", "spread"), [(0.5, 0.0), (0.9, 0.004), (200.0, 1.0)])
def test_flat_patches_keep_their_variance(device, mean, spread):
    """E[x²] - E[x]² would lose it to cancellation."""
    call = masked_mse_call(patch=4, norm_pix=True)
    assert_accurate(call.replace(images=mean + spread * call.arguments["images"]).to(device))


def test_float16_errors_whose_squares_overflow(device):
    call = masked_mse_call()
    assert_accurate(call.replace(prediction=1000 * call.arguments["prediction"]).to(device, torch.float16))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float16, torch.float64], ids=label)
def test_a_mask_of_zeros_and_ones(device, dtype):
    call = masked_mse_call().to(device)
    assert_same_bits(call.replace(mask=call.arguments["mask"].to(dtype))(), call())


def call_in_one_pass(*shape, **options):
    """In float32, with a gradient for the prediction alone: the CPU writes that in the forward pass."""
    call = masked_mse_call(*shape, **options).tracked(["prediction"])
    return call, call.arguments["prediction"]


@pytest.mark.only_on("native")
@each_target_kind
@pytest.mark.parametrize("shape", [(3, 2, (2, 5), 3), (28, 3, (14, 14), 16)], ids=["small", "streamed"])
def test_one_pass_gives_the_bits_of_two(target, shape, norm_pix):
    call, prediction = call_in_one_pass(*shape, norm_pix=norm_pix)
    with Launches() as launches:  # a mode must see the operators, so it gets two passes
        (expected,) = call()
    assert launches.seen
    for grad in torch.tensor([1.0, -0.3, torch.inf]):
        (loss,) = call()
        assert "gradient" in vars(loss.grad_fn)
        first, again, of_two = (
            torch.autograd.grad(x, prediction, grad, retain_graph=True)[0] for x in (loss, loss, expected)
        )
        torch.testing.assert_close(
            (loss, first, again), (expected, of_two, of_two), rtol=0, atol=0, equal_nan=True
        )
        assert not first[~call.arguments["mask"]].any()


@pytest.mark.only_on("native")
@pytest.mark.above_kernels
def test_the_gradient_of_one_pass_is_returned_without_a_copy(target):
    call, prediction = call_in_one_pass()
    (loss,) = call()
    address = loss.grad_fn.gradient.data_ptr()
    loss.backward(retain_graph=True)
    assert prediction.grad.data_ptr() == address
    once = prediction.grad.clone()
    loss.backward()
    assert_same_bits(prediction.grad, 2 * once)


@pytest.mark.only_on("native")
@pytest.mark.above_kernels
def test_a_loss_that_is_dropped_frees_its_gradient(target):
    (loss,) = call_in_one_pass()[0]()
    gradient = weakref.ref(loss.grad_fn.gradient)
    del loss
    assert gradient() is None


@pytest.mark.only_on("native")
@pytest.mark.above_kernels
def test_no_gradient_is_held_under_checkpointing(target):
    call, prediction = call_in_one_pass()
    (loss,) = checkpoint(call, use_reentrant=False)
    assert "gradient" not in vars(loss.grad_fn)
    assert saved_bytes(call) < prediction.nbytes
    assert_same_bits(torch.autograd.grad(loss, prediction), torch.autograd.grad(call(), prediction))


@pytest.mark.only_on("native")
@pytest.mark.above_kernels
def test_one_pass_refuses_a_second_derivative(target):
    call, prediction = call_in_one_pass()
    (gradient,) = torch.autograd.grad(call(), prediction, create_graph=True)
    with pytest.raises(RuntimeError, match="has no derivative"):
        gradient.sum().backward()


def test_a_loss_scale_saves_float16_gradients_from_underflow(device):
    """Unscaled, each is below float16's smallest subnormal."""
    prediction = torch.full((8, 6, 27), 2.0**-18, dtype=torch.float16)
    mask = torch.ones(8, 6, dtype=torch.bool)
    call = masked_mse_call(8, mask=mask).replace(prediction=prediction, images=torch.zeros(8, 3, 6, 9))
    call = call.map(lambda _, x: x.to(device)).tracked(["prediction"])
    (gradient,) = torch.autograd.grad(65536 * call()[0], call.arguments["prediction"])
    torch.testing.assert_close(
        gradient, torch.full_like(gradient, 0.5 / prediction.numel()), atol=0, rtol=1e-3
    )


@given(
    st.integers(1, 3),
    st.integers(1, 5),
    st.tuples(st.integers(1, 4), st.integers(1, 4)),
    st.integers(2, 9),
    st.booleans(),
    dtypes,
)
def test_any_call(device, batch, channels, grid, patch, norm_pix, dtype):
    torch.manual_seed(0)
    mask = torch.rand(batch, grid[0] * grid[1]) < 0.6
    assert_accurate(
        masked_mse_call(batch, channels, grid, patch, mask=mask, norm_pix=norm_pix).to(device, dtype)
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"mask": torch.full((3, 6), 0.5)}, ValueError, "mask must hold only 0 and 1"),
        ({"patch_size": 2}, ValueError, r"images of 6×9 do not divide into patches of 2 \(patch_size\)"),
        ({"patch_size": 0}, ValueError, "patch_size must be at least 1"),
        ({"patch_size": 3.0}, TypeError, "patch_size must be an integer"),
        (
            {"channels": 1, "patch": 1, "norm_pix": True},
            ValueError,
            "norm_pix needs patches of more than one",
        ),
    ],
)
def test_wrong_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        masked_mse_call(**arguments)()


@pytest.mark.big
def test_one_large_patch_far_from_zero(device):
    images = 100 + torch.randn(1, 1, 1024, 1024)
    tensors = {
        "prediction": torch.randn(1, 1, 1024**2),
        "images": images,
        "mask": torch.ones(1, 1, dtype=torch.bool),
    }
    assert_accurate(Call("masked_mse", **tensors, patch_size=1024, norm_pix=True).to(device))
