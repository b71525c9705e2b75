import numpy as np
import pytest
import torch
from torch import nn

from tests.support.tints import tints


@pytest.fixture
def encoder():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 4, stride=4), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(*layers)
    model.pretrained_cfg = {"input_size": (3, 8, 8)}
    return model


@pytest.fixture
def data(tmp_path):
    """Writes an .npz of six noisy classes and returns its path. Keywords replace arrays, or remove them."""

    def write(**changes):
        arrays = dict(zip(("x_train", "y_train"), tints(20, seed=0), strict=True))
        arrays |= dict(zip(("x_test", "y_test"), tints(10, seed=1), strict=True)) | changes
        np.savez(tmp_path / "data.npz", **{name: x for name, x in arrays.items() if x is not None})
        return tmp_path / "data.npz"

    return write
