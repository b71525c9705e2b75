import pytest
import torch
from torch import nn

from tests.support.tints import tints, write_folder
from tilefuse.data import open_data
from tilefuse.encoders import create_encoder, untrained_twin
from tilefuse.evaluation import calibrate, features
from tilefuse.evaluation.sources import fresh_copy


def test_features_follow_the_encoders_config_and_skip_the_unreadable(tmp_path):
    images, labels = tints(3, seed=0, classes=2)
    write_folder(tmp_path, images, labels)
    (tmp_path / "a/001.png").write_bytes(b"no picture")
    encoder = nn.Sequential(nn.Dropout(), nn.Flatten().eval())
    encoder.pretrained_cfg = {"input_size": (3, 4, 4), "crop_pct": 0.5, "mean": (0, 0.5, 1), "std": (1, 2, 4)}
    rows, kept = features(encoder, open_data(tmp_path).train, batch_size=4)
    assert kept.tolist() == [0, 2, 3, 4, 5]
    middles = torch.tensor(images[kept, 2:6, 2:6]) / 255
    expected = (middles - torch.tensor([0, 0.5, 1])) / torch.tensor([1, 2, 4])
    torch.testing.assert_close(rows, expected.permute(0, 3, 1, 2).flatten(1))
    assert [module.training for module in encoder.modules()] == [True, True, False]


def test_calibration_standardises_its_inputs_and_keeps_the_momentum():
    norm, x = torch.nn.BatchNorm1d(1), torch.tensor([[3.0], [5], [7]])
    calibrate(norm, (x,))
    assert norm(x).flatten().tolist() == pytest.approx([-1, 0, 1], abs=1e-5)
    assert norm.momentum == 0.1


def test_a_fresh_copy_keeps_no_weight():
    model = nn.Sequential(nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 2, 8))
    for parameter in model.parameters():
        parameter.data.fill_(7)
    fresh = fresh_copy(model, seed=0)
    assert all(parameter.abs().max() <= 1 for parameter in fresh.parameters())
    assert torch.equal(fresh[0].weight, fresh_copy(model, seed=0)[0].weight)
    model.token = nn.Parameter(torch.ones(4))
    with pytest.raises(ValueError, match="the encoder's token"):
        fresh_copy(model, seed=0)


def test_a_timm_model_is_reinitialised_by_timm_unless_it_was_modified():
    model = create_encoder("resnet_32px", 32)
    torch.testing.assert_close(fresh_copy(model, 3).state_dict(), untrained_twin(model, 3).state_dict())
    model.maxpool = nn.Identity()
    assert isinstance(fresh_copy(model, 3).maxpool, nn.Identity)
