import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.accuracy import assert_accurate, assert_same_bits, dtypes, each_dtype, each_shape
from tilefuse.check import embed_visible_call


@each_shape(  # batch, channels, grid, patch, kept, width
    small=[
        (1, 1, (1, 1), 1, 1, 1),
        (2, 4, (3, 1), 2, 3, 130),
        (5, 1, (4, 5), 5, 13, 17),
        (2, 3, (1, 2), 8, 1, 3),
    ],
    big=[
        (4, 3, (6, 4), 16, 6, 96),
        (30, 3, (8, 8), 4, 17, 65),
        (2, 3, (3, 3), 14, 5, 401),
        (2, 2, (2, 2), 32, 2, 2048),
    ],
)
def test_sizes(device, shape, dtype):
    assert_accurate(embed_visible_call(*shape).to(device, dtype))


@pytest.mark.parametrize("absent", [("bias",), ("position",), ("bias", "position")], ids="-".join)
def test_optional_arguments(device, absent):
    assert_accurate(embed_visible_call(**dict.fromkeys(absent)).to(device))


@each_dtype
def test_repeated_indices_add_their_gradients(device, dtype):
    assert_accurate(embed_visible_call(keep=torch.randint(3, (3, 9))).to(device, dtype))


def test_hidden_patches_never_reach_a_result(device):
    call = embed_visible_call(keep=torch.tensor([[1, 2], [2, 0], [0, 1]])).to(device)
    expected = call.results()
    call.arguments["images"][0, :, :3, :3] = torch.nan
    call.arguments["images"][:, :, 3:] = torch.inf
    call.arguments["position"][3:] = torch.nan
    assert_same_bits(call.results(), expected)
    assert not expected["gradient of images"][:, :, 3:].any()


@given(
    st.integers(1, 3),
    st.integers(1, 4),
    st.tuples(st.integers(1, 4), st.integers(1, 4)),
    st.integers(1, 6),
    st.integers(0, 9),
    st.integers(1, 40),
    dtypes,
)
def test_any_call(device, batch, channels, grid, patch, kept, width, dtype):
    torch.manual_seed(0)
    keep = torch.randint(grid[0] * grid[1], (batch, kept))
    assert_accurate(
        embed_visible_call(batch, channels, grid, patch, width=width, keep=keep).to(device, dtype)
    )


def test_images_must_divide_into_patches():
    with pytest.raises(ValueError, match=r"images of 6×10 do not divide into patches of 3 .*weight"):
        embed_visible_call(images=torch.randn(3, 3, 6, 10))()


def test_patches_must_be_square():
    with pytest.raises(ValueError, match="weight must have shape"):
        embed_visible_call(weight=torch.randn(19, 3, 3, 1))()
