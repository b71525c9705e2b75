import pytest
import torch

from tilefuse.encoders import create_channel_encoder, load_encoder, save_encoder
from tilefuse.encoders.channels import lab_channels
from tilefuse.evaluation.sources import fresh_copy
from tilefuse.views import MEAN, STD
from tilefuse.views.color import lab_to_rgb, rgb_to_lab

NARROW = {"channels": (8, 8, 16, 16), "stem_width": 4}
every_kind = pytest.mark.parametrize("inputs", [["l"], ["l", "ab"], ["rgb", "hha"]], ids="+".join)


def narrow(inputs, **options):
    return create_channel_encoder("resnet10t", 32, inputs, **NARROW | options).eval()


def normalised(rgb):
    return (rgb - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


@every_kind
def test_a_saved_encoder_loads_and_can_be_reinitialised(inputs, tmp_path):
    torch.manual_seed(7)
    encoder, images = narrow(inputs, output_stride=8), torch.randn(2, 3, 32, 32)
    save_encoder(encoder, tmp_path)
    loaded = load_encoder(tmp_path)
    for model in (loaded, fresh_copy(loaded, 7)):
        torch.testing.assert_close(model.state_dict(), encoder.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(model(images), encoder(images))
        assert model.forward_features(images).shape == (2, encoder.num_features, 4, 4)
        assert tuple(model.pretrained_cfg["input_size"]) == (3, 32, 32)


@every_kind
def test_intermediate_shapes_match_feature_info(inputs):
    encoder, images = narrow(inputs), torch.randn(2, 3, 64, 96)
    last, maps = encoder.forward_intermediates(images)
    described = [(x["num_chs"], 64 // x["reduction"], 96 // x["reduction"]) for x in encoder.feature_info]
    assert [x.shape[1:] for x in maps] == described
    assert all(encoder.get_submodule(x["module"]) for x in encoder.feature_info)
    torch.testing.assert_close(encoder.forward_head(last), encoder(images))
    early = encoder.forward_intermediates(images, indices=[0, 2], stop_early=True, intermediates_only=True)
    torch.testing.assert_close(early, [maps[0], maps[2]])


def test_each_branch_sees_only_its_own_channels():
    lab = rgb_to_lab(0.4 + 0.2 * torch.rand(2, 3, 32, 32))
    encoder = narrow(["l", "ab"])
    features = encoder(normalised(lab_to_rgb(lab)))
    direct = [encoder.branches["l"](lab[:, :1] / 50 - 1), encoder.branches["ab"](lab[:, 1:] / 50)]
    torch.testing.assert_close(features, torch.cat(direct, dim=1), rtol=1e-3, atol=1e-4)


def test_lab_stays_exact_under_autocast():
    images = normalised(torch.rand(2, 3, 8, 8))
    with torch.autocast("cpu"):
        found = lab_channels(images)
    torch.testing.assert_close(found, lab_channels(images), rtol=0, atol=0)


@pytest.mark.parametrize("inputs", [[], ["hha"], ["l", "l"], ["lab"]])
def test_invalid_channel_names_raise(inputs):
    with pytest.raises(ValueError, match="must be different names from l, ab"):
        narrow(inputs)


def test_a_vit_is_refused():
    with pytest.raises(ValueError, match="must be a convnet"):
        create_channel_encoder("vit_32px", 32, ["l"])
