"""The small runs and models whose files a release's folder holds."""

from unittest import mock

import numpy as np
import torch
from PIL import Image

from tests.methods import small
from tests.support.pans import pan
from tilefuse.encoders import creation
from tilefuse.training import pretrain

STEPS, STOPPED_AFTER = 4, 2
EXPORTED = ["simclr", "mae", "split-brain"]  # a ResNet, a ViT, and one that converts its input to Lab
IMAGES = small.batch(count=16)[0]
ROWS = np.sin(np.arange(120.0) ** 2).reshape(40, 3)


def run(method, out, **options):
    data = _clip(out.parent / "clip") if method == "video-color" else IMAGES
    with mock.patch.dict(creation.SMALL, small.ENCODERS):
        return pretrain(method, data, out, device="cpu", precision="fp32", quiet=True, **options)


def _clip(folder):
    """A run knows its data by the files' sizes, which a compressed format would leave to the library."""
    folder.mkdir(exist_ok=True)
    for number, frame in enumerate(pan(6)):
        Image.fromarray(frame).save(folder / f"frame{number}.bmp")
    return folder


@torch.no_grad()
def features(encoder):
    return encoder(IMAGES[:2] / 255).flatten().tolist()
