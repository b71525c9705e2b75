"""A NaN or an infinity shows in every op's results as in the reference's, so that GradScaler sees it."""

import itertools

import pytest
import torch

from tests.support.accuracy import assert_accurate, label
from tests.support.calls import arrays, changed, reference_of, with_cotangents, with_gradients


def non_finite_gradients(results):
    return {name for name, x in results.items() if name.startswith("gradient") and not x.isfinite().all()}


def inject(call, name, value):
    """The call with `value`, or its negative, at the first place in `name` where the reference shows it."""
    for index, signed in itertools.product(range(call.tensors()[name].numel()), (value, -value)):
        injected = changed(call, name, torch.clone)
        injected.tensors()[name].view(-1)[index] = signed
        if not all(output.isfinite().all() for output in injected(reference_of(call))):
            return injected
    raise AssertionError(f"the reference hides {value} in {name}")


@pytest.mark.parametrize(
    ("value", "dtype"), [(torch.nan, torch.bfloat16), (torch.inf, torch.float32)], ids=label
)
def test_in_an_input(call, device, value, dtype):
    call = call.to(device, dtype)
    for name in arrays(call):
        injected = inject(call, name, value)
        actual, expected = injected.results(), injected.results(reference_of(call))
        outputs = [key for key in expected if key.startswith("output")]
        for key in outputs:
            assert torch.equal(actual[key].isfinite(), expected[key].isfinite()), (
                f"{key}, for {value} in {name}"
            )
        assert non_finite_gradients(actual) or not non_finite_gradients(expected), f"for {value} in {name}"


@with_gradients
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_in_the_cotangents(call, device, value):
    call = call.to(device, torch.float16)
    results = call.results(with_cotangents(call, lambda grad: torch.full_like(grad, value)))
    assert non_finite_gradients(results) == {f"gradient of {name}" for name in call.differentiable()}


@with_gradients
def test_float16_gradients_overflow_to_infinity(call, device):
    """They must not stop at the greatest finite number: overflow is how GradScaler finds its scale."""
    call = call.to(device, torch.float16)
    scaled = with_cotangents(call, lambda grad: torch.full_like(grad, min(1e12, torch.finfo(grad.dtype).max)))
    assert non_finite_gradients(call.results(scaled))


@pytest.mark.parametrize("magnitude", [1e-8, 1e8])
@pytest.mark.per_backend
@pytest.mark.samples(
    "nt_xent",
    "info_nce",
    "siglip_loss",
    "supcon",
    "dino_loss",
    "ibot_loss",
    "dino_head_loss",
    "ibot_head_loss",
    "koleo",
    "masked_mse",
)
def test_the_ends_of_the_documented_range(call, magnitude):
    scaled = call.map(lambda name, x: x * magnitude if name in arrays(call) else x)
    assert_accurate(scaled)
