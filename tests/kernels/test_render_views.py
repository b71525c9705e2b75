import pytest
import torch

from tests.support.flops import assert_flops_as_counted, interpreted_only
from tilefuse.reference.render_views import Draws
from tilefuse.views import View


@interpreted_only
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_flops_are_as_counted(dtype):
    pixels = torch.zeros(1, 3, 2, 2, dtype=torch.uint8)
    draws = Draws.only_crop(torch.ones(2, 4))._replace(sigma=torch.tensor([0.0, 2.9]))
    names = assert_flops_as_counted(lambda: View(33, blur=0.5).render(pixels, draws, dtype=dtype))
    assert "render_views._render_kernel" in names
