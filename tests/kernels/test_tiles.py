import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton is not installed")

import triton.language as tl  # noqa: E402

from tests.support.accuracy import each_half  # noqa: E402
from tilefuse.kernels.launch import Settings, Table, launch  # noqa: E402
from tilefuse.kernels.tiles import load, matrix, store  # noqa: E402

pytestmark = pytest.mark.only_on("triton")


@triton.jit
def copy(source, target, SIZE: tl.constexpr):
    indices = tl.arange(0, SIZE)
    store(target, indices, indices, load(source, indices, indices))


def copy_into(target, source):
    launch(copy, (1,), Table(Settings(SIZE=32)), matrix(source), matrix(target))


@each_half
def test_a_store_rounds_as_torch_does(device, dtype):
    source = torch.randn(32, 32, device=device)
    half_step = torch.finfo(dtype).eps / 2
    special = [1 + half_step, 1 + 3 * half_step, 2 - half_step / 2, 3.4e38, -torch.inf, torch.nan, 0.0]
    source[0, : len(special)] = torch.tensor(special)
    target = torch.empty_like(source, dtype=dtype)
    copy_into(target, source)
    torch.testing.assert_close(target, source.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_a_tile_reads_zeros_and_writes_nothing_past_the_ends(device):
    source, padded = torch.randn(9, 9, device=device), torch.ones(12, 12, device=device)
    expected = padded.clone()
    expected[:7, :6] = 0
    expected[:3, :5] = source.T[::3, :5]
    copy_into(padded[:7, :6], source.T[::3, :5])
    assert torch.equal(padded, expected)
