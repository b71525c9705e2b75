import pytest
import torch

from tests.methods import small
from tilefuse.encoders import create_encoder
from tilefuse.methods import MAE


@pytest.mark.parametrize("pattern", ["random", "block", "grid"])
def test_masked_patches_do_not_affect_the_prediction(pattern):
    method = small.build("mae", mask_pattern=pattern, mask_ratio=0.5)
    images, keep, mask = method.views(small.batch(), torch.Generator())
    hidden = mask.view(8, 1, 4, 4).repeat_interleave(4, 2).repeat_interleave(4, 3)
    assert keep.shape == (8, 8)
    assert torch.equal(
        method.predict(images.masked_fill(hidden, torch.nan), keep), method.predict(images, keep)
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"reg_tokens": 2, "no_embed_class": True}, {"class_token": False, "pre_norm": True}],
    ids=["plain", "registers", "no class token"],
)
def test_encoding_all_patches_matches_timms_forward_features(options):
    encoder = create_encoder("vit_32px", 16, depth=1, global_pool="avg", fc_norm=False, **options)
    method, images = (
        MAE(encoder, decoder_width=8, decoder_depth=1, decoder_heads=2),
        torch.randn(2, 3, 16, 16),
    )
    everything = torch.arange(encoder.patch_embed.num_patches).repeat(2, 1)
    torch.testing.assert_close(method.encode(images, everything), encoder.forward_features(images))


@pytest.mark.parametrize("pattern", ["random", "block", "grid"])
@pytest.mark.parametrize("depth", [1, 2])
def test_the_step_decodes_only_masked_patches_and_gives_the_same_gradients(pattern, depth):
    method, rows = small.build("mae", mask_pattern=pattern, decoder_depth=depth).double(), []
    images, keep, mask = method.views(small.batch(), torch.Generator().manual_seed(0))
    expected = method(images.double(), keep, mask)
    expected.backward()
    gradients = small.gradients(method)
    method.zero_grad()
    method.to_pixels.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    loss = method.backward(method, (images.double(), keep, mask), None)
    torch.testing.assert_close((loss, small.gradients(method)), (expected, gradients))
    assert rows == [12]
