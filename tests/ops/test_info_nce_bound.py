import math

import pytest
import torch

import tilefuse


@pytest.mark.above_kernels
def test_distinct_rows_give_log_n_and_identical_rows_give_0(device):
    distinct, same = torch.eye(8, device=device), torch.ones(8, 8, device=device)
    for rows, expected in [(distinct, math.log(8)), (same, 0)]:
        bound = tilefuse.info_nce_bound(tilefuse.info_nce(rows, rows, temperature=0.01), 8)
        assert bound.item() == pytest.approx(expected, abs=1e-4)


def test_it_keeps_the_shape_and_gradient_of_the_loss():
    loss = torch.tensor([0.5, 2.0], requires_grad=True)
    bound = tilefuse.info_nce_bound(loss, 4)
    assert bound.tolist() == pytest.approx([math.log(4) - 0.5, math.log(4) - 2])
    assert torch.autograd.grad(bound.sum(), loss)[0].tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("loss", "candidates", "error", "message"),
    [
        (0.5, 4, TypeError, "loss must be a tensor"),
        (torch.tensor(0.5), 0, ValueError, "candidates must be at least 1"),
        (torch.tensor(0.5), 4.0, TypeError, "candidates must be an integer"),
    ],
)
def test_wrong_arguments_are_refused(loss, candidates, error, message):
    with pytest.raises(error, match=message):
        tilefuse.info_nce_bound(loss, candidates)
