import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.accuracy import assert_accurate, assert_same_bits, dtypes, each_shape, label
from tilefuse.check import ibot_head_loss_call, ibot_loss_call

both_forms = pytest.mark.parametrize("make", [ibot_loss_call, ibot_head_loss_call], ids=["logits", "head"])


@each_shape(small=[(1, 3), (5, 130)], big=[(37, 2100), (300, 17), (3, 65536)])  # patches, prototypes
def test_sizes(device, shape, dtype):
    assert_accurate(ibot_loss_call(*shape).to(device, dtype))


@both_forms
def test_without_a_mask(device, make):
    assert_accurate(make(3, mask=None).to(device))


@pytest.mark.above_kernels
@both_forms
def test_each_image_weighs_the_same_and_one_with_no_masked_patch_counts_as_0(device, make):
    mask = torch.tensor([[0, 0, 0], [1, 1, 1], [0, 0, 0], [0, 1, 0], [0, 0, 0]], dtype=torch.bool)
    call = make(4, mask=mask).to(device)

    def loss_of(patches):
        part = call.map(lambda name, x: x[patches] if name in ("student", "teacher") else x)
        return part.replace(mask=None)()[0]

    torch.testing.assert_close(call()[0], (loss_of(slice(0, 3)) + loss_of(slice(3, 4))) / 5)


@pytest.mark.above_kernels
@both_forms
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float16], ids=label)
def test_a_mask_of_any_dtype_in_rows_and_columns(device, make, dtype):
    call = make(4).to(device)
    grid = call.arguments["mask"].view(3, 2, 3).to(dtype)
    assert_same_bits(call.replace(mask=grid).results(), call.results())


@pytest.mark.above_kernels
@both_forms
@pytest.mark.parametrize("options", [{}, {"mask": None}], ids=["mask", "no mask"])
def test_no_masked_patch_gives_zero_loss(device, make, options):
    for name, result in make(0, **options).to(device).results().items():
        assert not result.any(), f"{name} is {result}"


@given(st.integers(1, 9), st.integers(2, 70), dtypes)
def test_any_call(device, patches, prototypes, dtype):
    torch.manual_seed(0)
    assert_accurate(ibot_loss_call(patches, prototypes).to(device, dtype))


@both_forms
@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([[1, 1], [0, 0]], "mark as many patches"),
        ([[1, 2], [1, 0]], "hold only 0 and 1"),
        ([1, 1, 1], "have shape"),
    ],
)
def test_a_wrong_mask_is_refused(make, mask, message):
    with pytest.raises(ValueError, match=f"mask must {message}"):
        make(3, mask=torch.tensor(mask))()
