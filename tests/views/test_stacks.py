import torch

from tilefuse.views import View
from tilefuse.views.stacks import stack_views

PIXELS = torch.randint(256, (6, 9, 20, 24), generator=torch.Generator().manual_seed(0)).byte()


def test_each_frame_gets_the_view_that_it_would_get_alone():
    view = View(8, jitter=1.0)
    alone = [view(x, torch.Generator().manual_seed(1)) for x in PIXELS.split(3, dim=1)]
    assert torch.equal(stack_views(view, PIXELS, torch.Generator().manual_seed(1)), torch.stack(alone, 1))


def test_shake_moves_a_crop_within_its_limit_and_keeps_its_size():
    columns = torch.linspace(0, 1, 65).expand(200, 6, 65, 65)
    view = View(16, scale=(0.25, 0.25), ratio=(1, 1), flip=0, mean=(0, 0, 0), std=(1, 1, 1))
    views = stack_views(view, columns, torch.Generator().manual_seed(0), shake=0.1)
    left, right = 64 * views[:, :, 0, 0, 1], 64 * views[:, :, 0, 0, -2]
    torch.testing.assert_close(right - left, torch.full_like(left, 26), atol=0.1, rtol=0)
    assert 0.15 * 32 < left.diff().abs().max() <= 0.2 * 32
