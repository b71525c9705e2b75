"""Some processors multiply long rows of bfloat16 two entries at a time. These rows have odd lengths."""

import pytest
import torch

from tests.support.accuracy import assert_accurate
from tests.support.calls import arrays
from tilefuse import check

pytestmark = pytest.mark.only_on("native")

CALLS = {
    "nt_xent": lambda: check.nt_xent_call(67, 291),
    "info_nce": lambda: check.info_nce_call(35, 291, queue=131),
    "affinity_readout": lambda: check.affinity_readout_call(1, 131, 35, 291, 33),
    "dino_head_loss": lambda: check.dino_head_loss_call(19, 131, width=291, teacher_width=33),
    "embed_visible": lambda: check.embed_visible_call(9, patch=11, width=67),
    "knn": lambda: check.knn_call(width=291, k=1),
}


def before_nans(_, x):
    """The same values, each row followed by a NaN that is not part of it."""
    if not x.is_floating_point() or not x.ndim:
        return x
    return torch.nn.functional.pad(x, (0, 1), value=torch.nan)[..., :-1]


@pytest.mark.parametrize("op", CALLS)
def test_the_element_after_a_row_is_not_read(op, device):
    assert_accurate(CALLS[op]().to(device, torch.bfloat16).map(before_nans))


@pytest.mark.parametrize("op", ["nt_xent", "info_nce", "affinity_readout", "dino_head_loss"])
def test_a_nan_in_the_last_entry_shows(op, device):
    for name in arrays(CALLS[op]()):
        call = CALLS[op]().to(device, torch.bfloat16)
        call.tensors()[name].view(-1)[-1] = torch.nan
        assert call()[0].isnan().any(), name
