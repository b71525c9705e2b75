"""FSDP beside DDP: what the two ranks of test_ranks.py run, and what must hold of their folders."""

import contextlib
import pickle
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from tests.methods.small import ENCODERS, OPTIONS, batch
from tests.training.toy import log_of, outcome
from tilefuse.encoders import creation
from tilefuse.training import Callback, Trainer

IMAGES, LIMIT = batch(count=16)[0], 0.1
# AdamW would magnify the rounding errors of gradients that are 0 in theory, so most methods use SGD.
SETTINGS = {"image_size": 16, "batch_size": 8, "optimizer": "sgd", "max_gradient_norm": LIMIT, "warmup": 0}
METHODS = {
    "simclr": {"learning_rate": 0.1},
    "moco": {"learning_rate": 0.1, "key_momentum": 0.5, "queue_size": 12},
    "mae": {"optimizer": "adamw", "learning_rate": 1e-4},
    "dino": {"learning_rate": 0.1, "teacher_momentum": 0.5},
    "dinov2": {"learning_rate": 0.1, "teacher_momentum": 0.5, "encoder": "deep vit", "drop_path": 0.25},
}
SPLIT = {"micro_batch": 2, "activation_checkpointing": True}


class AllSharded(Callback):
    """Each rank holds its half of every parameter, the teacher's too, and of every gradient and moment."""

    def on_step_end(self, trainer):
        parameters = list(trainer.method.parameters())
        gradients = [x.grad for x in parameters if x.grad is not None]
        moments = [x for state in trainer.optimizer.state.values() for x in state.values() if x.ndim]
        assert len(moments) >= len(gradients) > 0
        for tensor in parameters + gradients + moments:
            assert isinstance(tensor, DTensor)
            assert len(tensor.to_local()) <= (len(tensor) + 1) // 2


class CopyFirstCheckpoint(Callback):
    """Leaves in each of `folders` what a run that was killed after its first step would."""

    def __init__(self, folders):
        self.folders = folders

    def on_checkpoint(self, trainer, path):
        for folder in self.folders if trainer.state.step == 1 and dist.get_rank() == 0 else ():
            shutil.copytree(path.parent, folder)


def fit(name, out, settings=(), *, copies=(), resume=False, draw=False, **options):
    settings = SETTINGS | OPTIONS[name] | METHODS[name] | dict(settings)
    callbacks = [AllSharded()] if options.get("fsdp") else []
    if copies:
        callbacks, options = [*callbacks, CopyFirstCheckpoint(copies)], options | {"checkpoint_seconds": 0}
    options = {"device": "cpu", "precision": "fp32", "quiet": True, "steps": 2} | options
    trainer = Trainer(name, settings=settings, callbacks=callbacks, **options)
    pictures = (
        contextlib.nullcontext()
        if draw
        else mock.patch("tilefuse.training.run.draw_pictures", return_value=[])
    )
    with mock.patch.dict(creation.SMALL, ENCODERS), pictures:
        trainer.fit(IMAGES, out, resume=resume)
    return trainer


def failing_compiler(forward, **options):
    """It fails in the backward pass, when the heads have gradients already."""

    def fail(grad):
        raise RuntimeError("no compiler")

    def compiled(*arguments):
        output = forward(*arguments)
        if output.requires_grad:
            output.register_hook(fail)
        return output

    return compiled


def train():
    for name in METHODS:
        fit(name, f"{name}-ddp", copies=["mae-to-fsdp"] if name == "mae" else [])
        copies = [f"{name}-fsdp-resumed", *(["mae-to-ddp", "mae-to-one"] if name == "mae" else [])]
        fit(name, f"{name}-fsdp", fsdp=True, copies=copies, draw=name == "dinov2")
        method = fit(name, f"{name}-fsdp-resumed", fsdp=True, resume=True).method
    assert {type(x) for x in pickle.loads(pickle.dumps(method)).parameters()} == {torch.nn.Parameter}

    fit("mae", "mae-to-ddp", resume=True)
    fit("mae", "mae-to-fsdp", fsdp=True, resume=True)
    for name in ("simclr", "mae"):  # gradient caching, and accumulation
        fit(name, f"{name}-split-ddp", steps=1, **SPLIT)
        fit(name, f"{name}-split-fsdp", steps=1, fsdp=True, **SPLIT)

    if hasattr(FSDPModule, "reset_iter_state"):
        with mock.patch("torch.compile", failing_compiler):
            fit("dinov2", "dinov2-retried", fsdp=True, compile=True)
        if dist.get_rank() == 0:
            assert outcome(Path("dinov2-retried")) == outcome(Path("dinov2-fsdp"))

    with pytest.raises(ValueError, match="fsdp cannot use lars"):
        fit("simclr", "refused", {"optimizer": "lars"}, fsdp=True)
    with pytest.raises(ValueError, match="a batch_size that 2 ranks divide; got 7"):
        fit("simclr", "refused", {"batch_size": 7}, fsdp=True)


def assert_alike(folder, expected):
    for file in ("checkpoint.safetensors", "encoder/model.safetensors"):
        assert_close(load_file(folder / file), load_file(expected / file), rtol=1e-4, atol=1e-5)
    for key in ("loss", "gradient_norm"):
        assert [x[key] for x in log_of(folder)] == pytest.approx([x[key] for x in log_of(expected)], rel=1e-4)


def check(root):
    for name in METHODS:
        assert max(entry["gradient_norm"] for entry in log_of(root / f"{name}-fsdp")) > LIMIT
        assert_alike(root / f"{name}-fsdp", root / f"{name}-ddp")
        assert outcome(root / f"{name}-fsdp-resumed") == outcome(root / f"{name}-fsdp")
    for name in ("simclr", "mae"):
        assert_alike(root / f"{name}-split-fsdp", root / f"{name}-split-ddp")
    assert_alike(root / "mae-to-ddp", root / "mae-ddp")
    assert_alike(root / "mae-to-fsdp", root / "mae-ddp")
    assert (root / "dinov2-fsdp/pictures/patch_pca.png").exists()
    assert not (root / "refused").exists()

    # One process draws other views, so its last step differs, by no more than AdamW's small steps.
    fit("mae", root / "mae-to-one", resume=True)
    alone, sharded = (load_file(root / x / "encoder/model.safetensors") for x in ("mae-to-one", "mae-fsdp"))
    assert_close(alone, sharded, rtol=0, atol=2e-4)
    assert log_of(root / "mae-to-one")[0]["loss"] == log_of(root / "mae-fsdp")[0]["loss"]
