import copy

import pytest
import torch
from torch import nn

from tilefuse.methods import Method
from tilefuse.training import Recipe
from tilefuse.training.convolutions import keep_thin_inputs_channels_first
from tilefuse.training.distributed import distributed_context


class Convolution(Method):
    def __init__(self, kernel):
        super().__init__()
        self.layer = nn.Conv2d(64, 128, kernel, 2, kernel // 2, bias=False)

    def forward(self, x):
        return self.layer(x).float().sum()


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (2, 2)])
def test_bfloat16_gives_a_strided_convolution_of_few_pixels_its_gradient(kernel, shape):
    torch.manual_seed(0)
    method = Convolution(kernel).to(memory_format=torch.channels_last)
    # Sums of these are whole numbers to 256, which bfloat16 holds exactly however a kernel adds them.
    x = torch.randint(-1, 2, (128, 64, *shape)).float().contiguous(memory_format=torch.channels_last)
    exact = copy.deepcopy(method)
    exact(x).backward()
    with distributed_context("cpu") as distributed:
        train_step = distributed.prepare(method, Recipe(1, 0.1), "bf16")
        for _ in range(5):
            for count in (2**14, 2**16, 2**18, method.layer.weight.numel()):
                torch.full((count,), torch.nan)  # fills with NaN the memory that the gradient may reuse
            train_step.begin(0, 0.0)
            train_step.backward((x,), torch.Generator())
            assert torch.equal(method.layer.weight.grad, exact.layer.weight.grad)


def test_a_thin_strided_pointwise_convolution_has_the_right_gradient_channels_last():
    layer, images = torch.nn.Conv2d(3, 48, 1, stride=2, bias=False), torch.randn(4, 3, 224, 224)
    keep_thin_inputs_channels_first(layer.to(memory_format=torch.channels_last))
    output = layer(images.contiguous(memory_format=torch.channels_last))
    assert output.is_contiguous()
    output.mean().backward()
    torch.testing.assert_close(layer.weight.grad[0].flatten(), images[..., ::2, ::2].mean((0, 2, 3)) / 48)
