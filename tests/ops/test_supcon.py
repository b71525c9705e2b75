import pytest
import torch

import tilefuse
from tests.support.accuracy import assert_accurate, assert_same_bits, each_dtype, each_shape
from tilefuse.check import supcon_call
from tilefuse.ops import supcon


# 33 and 385 rows leave the C++ kernel's last block empty.
@each_shape(small=[(3, 130), (33, 2), (65, 17)], big=[(200, 128), (385, 33), (777, 9), (97, 600)])
def test_sizes(device, shape, dtype):
    assert_accurate(supcon_call(*shape, reduction="none").to(device, dtype))


@each_dtype
@pytest.mark.parametrize("temperature", [100.0, 0.01, 0.001])
def test_temperatures(device, dtype, temperature):
    assert_accurate(supcon_call(temperature=torch.tensor(temperature), reduction="sum").to(device, dtype))


@pytest.mark.parametrize("labels", [[4], [1, 2], [3, 3], [0, 2**32, 2**33, -(2**63), 1]], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_positive_or_no_choice_gives_zeros(device, labels, reduction):
    call = supcon_call(len(labels), labels=torch.tensor(labels), reduction=reduction).to(device)
    for results in (call.results(), call.results(tilefuse.reference.supcon)):
        assert not any(x.any() for x in results.values())


def test_an_anchor_with_no_positive_is_left_out_of_the_mean(device):
    call = supcon_call(5, labels=torch.tensor([7, 7, 1, 7, 2])).to(device)
    (losses,) = call.replace(reduction="none")()
    assert (losses > 0).tolist() == [True, True, False, True, False]
    torch.testing.assert_close(call()[0], losses.sum() / 3)


def test_pairs_give_nt_xent(device):
    rows = torch.randn(12, 5, device=device)
    loss = tilefuse.supcon(rows, torch.arange(12, device=device) // 2, temperature=0.3)
    torch.testing.assert_close(loss, tilefuse.nt_xent(rows, temperature=0.3))


def test_classes_that_are_well_apart(device):
    labels = torch.arange(16) // 2
    call = supcon_call(
        features=torch.eye(8)[labels] + 0.01 * torch.randn(16, 8), labels=labels, temperature=0.05
    )
    assert_accurate(call.replace(reduction="none").to(device), cancelling=1)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_labels_of_any_integer_dtype(device, dtype):
    call = supcon_call(6, labels=torch.arange(6) % 2).to(device)
    assert_same_bits(call.replace(labels=call.arguments["labels"].to(dtype)).results(), call.results())
    with pytest.raises(TypeError, match="labels must be integers"):
        call.replace(labels=call.arguments["labels"].float())()


@pytest.mark.only_on("native", "triton")
@pytest.mark.parametrize(
    ("rows", "start", "count"), [(9, 2, 4), pytest.param(700, 390, 20, marks=pytest.mark.big)]
)
def test_one_ranks_rows(target, rows, start, count):
    def part(features, labels, temperature):
        return supcon._forward(features, labels, temperature, start, count, target.backend)[0]

    def expected(**arguments):
        return tilefuse.reference.supcon(**arguments, reduction="none")[start : start + count]

    call = supcon_call(rows).to(target.device)
    torch.testing.assert_close(call.results(part), call.results(expected), rtol=1e-4, atol=1e-4)
