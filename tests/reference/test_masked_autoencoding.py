import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tilefuse import reference

KEEP = torch.tensor([[5, 0, 2], [1, 4, 0]])
SAMPLE = torch.arange(2)[:, None]


def test_gather_tokens_is_indexing():
    tokens, position = torch.randn(2, 6, 4), torch.randn(6, 4)
    assert_close(reference.gather_tokens(tokens, KEEP, position), (tokens + position)[SAMPLE, KEEP])


def test_scatter_tokens_is_assignment():
    visible, mask_token, position = torch.randn(2, 3, 4), torch.randn(4), torch.randn(6, 4)
    expected = mask_token.repeat(2, 6, 1)
    expected[SAMPLE, KEEP] = visible
    assert_close(reference.scatter_tokens(visible, KEEP, mask_token, 6, position), expected + position)


def test_embed_visible_is_a_convolution_then_indexing():
    images, position, convolution = torch.randn(2, 3, 8, 12), torch.randn(6, 5), torch.nn.Conv2d(3, 5, 4, 4)
    expected = (convolution(images).flatten(2).mT + position)[SAMPLE, KEEP]
    assert_close(
        reference.embed_visible(images, convolution.weight, convolution.bias, KEEP, position), expected
    )


@pytest.mark.parametrize("norm_pix", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
def test_masked_mse_is_maes_loss_patch_by_patch(channels, norm_pix):
    images, prediction = torch.rand(2, channels, 8, 12), torch.randn(2, 6, 16 * channels)
    mask = torch.ones(2, 6)
    mask[SAMPLE, KEEP] = 0
    losses = []
    for sample, patch in mask.nonzero().tolist():
        top, left = 4 * (patch // 3), 4 * (patch % 3)
        pixels = torch.cat([images[sample, :, top + y, left + x] for y in range(4) for x in range(4)])
        if norm_pix:
            pixels = pixels - pixels.mean()
            pixels = pixels / (pixels @ pixels / (len(pixels) - 1) + 1e-6).sqrt()
        losses.append(F.mse_loss(prediction[sample, patch], pixels))
    loss = reference.masked_mse(prediction, images, mask, patch_size=4, norm_pix=norm_pix)
    assert_close(loss, torch.stack(losses).mean())
