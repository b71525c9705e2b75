"""A NaN or an infinity shows in every op's results as in the reference's, so that GradScaler sees it."""

import pytest
import torch

from tests.support.accuracy import label
from tests.support.calls import arrays, changed, reference_of, with_cotangents


def spoilt_gradients(results):
    return {name for name, x in results.items() if name.startswith("gradient") and not x.isfinite().all()}


@pytest.mark.parametrize(
    ("value", "dtype"), [(torch.nan, torch.bfloat16), (torch.inf, torch.float32)], ids=label
)
def test_in_an_input(call, device, value, dtype):
    call = call.to(device, dtype)
    clean = call.results(reference_of(call))
    for name in arrays(call):
        read = clean[f"gradient of {name}"].abs().argmax()  # an element that matters
        spoilt = changed(call, name, lambda x, read=read: x.flatten().index_fill(0, read, value).view_as(x))
        actual, expected = spoilt.results(), spoilt.results(reference_of(call))
        outputs = [key for key in expected if key.startswith("output")]
        assert not all(expected[key].isfinite().all() for key in outputs)
        for key in outputs:
            assert torch.equal(actual[key].isfinite(), expected[key].isfinite()), (
                f"{key}, for {value} in {name}"
            )
        assert spoilt_gradients(actual) or not spoilt_gradients(expected), f"for {value} in {name}"


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_in_the_cotangents(call, device, value):
    call = call.to(device, torch.float16)
    results = call.results(with_cotangents(call, lambda grad: torch.full_like(grad, value)))
    assert spoilt_gradients(results) == {f"gradient of {name}" for name in call.floats()}


def test_float16_gradients_overflow_to_infinity(call, device):
    """They must not stop at the greatest finite number: overflow is how GradScaler finds its scale."""
    call = call.to(device, torch.float16)
    scaled = with_cotangents(call, lambda grad: torch.full_like(grad, min(1e12, torch.finfo(grad.dtype).max)))
    assert spoilt_gradients(call.results(scaled))
