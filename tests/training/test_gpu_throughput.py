"""The options for speed and memory, on a CUDA GPU."""

import pytest
import torch

from tests.methods import small
from tests.training.toy import log_of
from tilefuse.encoders import creation
from tilefuse.training import Callback, pretrain

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


class AssertAutotuning(Callback):
    def on_step_end(self, trainer):
        assert torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    "options",
    [
        {"compile": True},
        {"cuda_graphs": True},
        {"compile": True, "cuda_graphs": True},
        {"compile": True, "activation_checkpointing": True},
    ],
    ids=" and ".join,
)
@pytest.mark.parametrize("name", ["simclr", "moco", "mae", "dino", "dinov2"])
def test_an_option_needs_no_fallback_and_keeps_the_losses(name, options, tmp_path, monkeypatch, capsys):
    for encoder, recipe in small.ENCODERS.items():
        monkeypatch.setitem(creation.SMALL, encoder, recipe)
    settings = {"image_size": 16, "batch_size": 8, "optimizer": "lars", "learning_rate": 0.01}
    common = {"settings": settings | small.OPTIONS[name], "steps": 20, "device": "cuda", "precision": "fp32"}
    losses = []
    for folder, chosen in (("plain", {}), ("fast", options)):
        out = tmp_path / folder
        pretrain(name, small.batch(count=16)[0], out, callbacks=[AssertAutotuning()], **common, **chosen)
        losses.append([entry["loss"] for entry in log_of(out)])
    printed = capsys.readouterr().out
    assert not any(text in printed for text in ("failed", "Not using", "Not compiling"))
    assert losses[1] == pytest.approx(losses[0], rel=0.02)  # cuDNN's convolutions use TF32
    assert not torch.backends.cudnn.benchmark
