import pytest
import torch
from torch import nn

from tests.methods import small
from tilefuse.methods import SimCLR
from tilefuse.views import Tone


def test_rows_k_and_b_plus_k_are_different_views_of_one_image():
    levels = torch.tensor([0.2, 0.5, 0.8])
    images = levels.view(3, 1, 1, 1).expand(3, 1, 4, 4)
    (views,) = SimCLR(nn.Flatten(), 16, Tone(brightness=0.05)).views((images,), torch.Generator())
    means = views.mean((1, 2, 3)).view(2, 3)
    assert (means - levels).abs().max() <= 0.05
    assert (means[0] != means[1]).all()


@pytest.mark.parametrize(("head", "layers", "width"), [("none", 0, 16), ("linear", 1, 8), ("mlp", 2, 8)])
def test_each_head_has_its_layers_and_output_width(head, layers, width):
    method = small.build("simclr", head=head)
    assert sum(isinstance(layer, nn.Linear) for layer in method.head) == layers
    assert method(torch.randn(4, 3, 16, 16), project_only=True).shape == (4, width)


def test_gradient_caching_gives_the_whole_batchs_gradients_from_small_chunks():
    whole, cached = (small.build("simclr", encoder="vit", head="linear", chunk_size=x) for x in (None, 6))
    sizes = []
    cached.encoder.register_forward_pre_hook(lambda module, inputs: sizes.append(len(inputs[0])))
    assert small.losses(cached, [0]) == pytest.approx(small.losses(whole, [0]), rel=1e-5)
    torch.testing.assert_close(small.gradients(cached), small.gradients(whole), rtol=1e-4, atol=1e-5)
    assert max(sizes) == 6


def test_no_chunk_has_a_single_view():
    method, sizes = small.build("simclr", chunk_size=5), []  # 16 views are 5 + 5 + 5 + 1
    method.encoder.register_forward_pre_hook(lambda module, inputs: sizes.append(len(inputs[0])))
    small.losses(method, [0])
    assert set(sizes) == {4}
