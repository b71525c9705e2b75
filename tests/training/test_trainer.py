"""A user's own method, settings and callbacks."""

import dataclasses
import json
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_model
from torch import nn

from tests.training.toy import IMAGES, PRESETS, Toy, contents, log_of, outcome, run, send
from tilefuse.cli import main
from tilefuse.encoders import load_encoder
from tilefuse.methods import Method
from tilefuse.training import Callback, Recipe, Trainer, train

CPU = {"device": "cpu", "precision": "fp32", "quiet": True}


def own_encoder():
    return nn.Sequential(nn.Conv2d(3, 2, 6), nn.Flatten())


def own_method():
    torch.manual_seed(3)
    return Toy(own_encoder())


class Recorder(Callback):
    def __init__(self):
        self.calls = []
        for hook in (name for name in vars(Callback) if name.startswith("on_")):
            setattr(self, hook, lambda trainer, *_, hook=hook: self.calls.append((hook, trainer.state.step)))


def test_a_settings_object_trains_as_its_name_does(tmp_path, out):
    run(tmp_path / "named", seed=2)
    Trainer(PRESETS["tiny"], seed=2, **CPU).fit(IMAGES, out)
    assert outcome(out) == outcome(tmp_path / "named")
    record = json.loads((out / "run.json").read_text())
    assert (record["method"], record["preset"]) == ("ToySettings", "custom")


def test_resuming_with_a_changed_settings_object_is_refused(out, events):
    events[2] = send()
    with pytest.raises(KeyboardInterrupt):
        Trainer(PRESETS["tiny"], **CPU).fit(IMAGES, out)
    with pytest.raises(ValueError, match=r"has warmup 0\.25, not 0\.5"):
        Trainer(dataclasses.replace(PRESETS["tiny"], warmup=0.5), **CPU).fit(IMAGES, out, resume=True)


def test_a_method_with_any_encoder_trains_resumes_and_is_exported(tmp_path, out, events):
    options = {"settings": {"batch_size": 8, "learning_rate": 0.05}, "steps": 6, **CPU}
    method = own_method()
    Trainer(method, **options).fit(IMAGES, tmp_path / "uninterrupted")
    events[3] = send()
    with pytest.raises(KeyboardInterrupt):
        Trainer(own_method(), **options).fit(IMAGES, out)
    summary = Trainer(own_method(), **CPU).fit(IMAGES, out, resume=True)
    assert outcome(out) == outcome(tmp_path / "uninterrupted")

    with pytest.raises(ValueError, match=r"not a timm model.*load_model"):
        load_encoder(out)
    load_model(encoder := own_encoder(), summary.encoder / "model.safetensors")
    assert torch.equal(encoder[0].weight, method.encoder[0].weight)
    assert not torch.equal(encoder[0].weight, own_method().encoder[0].weight)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithLayer(type(PRESETS["tiny"])):
    activation: type = nn.ReLU


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (Method, {}, "Method has no network to export .* give it an `encoder`"),
        (own_method, {"preset": "paper"}, "a preset goes with a method's name"),
        (own_method, {"settings": {"temperature": 1}}, "Toy has no setting 'temperature'"),
        (lambda: WithLayer(**dataclasses.asdict(PRESETS["tiny"])), {}, "must be a JSON value; got .*ReLU"),
    ],
)
def test_an_invalid_custom_method_is_refused_before_the_folder_is_made(out, method, options, message):
    with pytest.raises(ValueError, match=message):
        Trainer(method(), **options, **CPU).fit(IMAGES, out)
    assert not out.exists()


def test_hooks_run_in_order(out):
    Trainer("toy", steps=2, callbacks=[recorder := Recorder()], **CPU).fit(IMAGES, out)
    assert recorder.calls == [
        ("on_train_start", 0),
        ("on_before_optimizer_step", 0),
        ("on_step_end", 1),
        ("on_before_optimizer_step", 1),
        ("on_step_end", 2),
        ("on_log", 2),
        ("on_checkpoint", 2),
        ("on_train_end", 2),
    ]


def test_hooks_can_change_the_gradients_and_the_log(out):
    class Freeze(Callback):
        def on_before_optimizer_step(self, trainer):
            trainer.method.encoder.zero_grad()

        def on_log(self, trainer, logs):
            logs["rate"] = trainer.optimizer.param_groups[0]["lr"]

    method, untrained = own_method(), own_method()
    Trainer(method, steps=3, callbacks=[Freeze()], **CPU).fit(IMAGES, out)
    assert torch.equal(method.encoder[0].weight, untrained.encoder[0].weight)
    assert not torch.equal(method.head[2].weight, untrained.head[2].weight)
    assert log_of(out)[-1]["rate"] == log_of(out)[-1]["learning_rate"]


def test_iterate_takes_the_steps_of_train_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = [(IMAGES,)] * 3, Recipe(3, 0.1)
    expected = list(train(own_method(), *arguments, torch.Generator().manual_seed(0)))
    trainer = Trainer(own_method(), callbacks=[recorder := Recorder()])
    assert list(trainer.iterate(*arguments, torch.Generator().manual_seed(0))) == expected
    assert recorder.calls[-2:] == [("on_step_end", 3), ("on_train_end", 3)]
    assert not contents(tmp_path)


@pytest.mark.parametrize("command", [False, True])
def test_only_the_command_changes_malloc(out, command):
    glibc = mock.patch("platform.libc_ver", return_value=("glibc", "2.36"))
    with glibc, mock.patch("tilefuse.cli.heap.ctypes") as ctypes:
        if command:
            np.save(data := out.with_name("images.npy"), IMAGES.numpy())
            assert main(f"train toy --data {data} --out {out} --steps 1 --device cpu".split()) == 0
        else:
            run(out, steps=1)
    assert ctypes.CDLL().mallopt.called == command


def test_a_cache_inside_the_run_folder_is_refused_before_any_work(out):
    with pytest.raises(ValueError, match="the cache must lie outside the run folder"):
        run(out, cache=out / "cache")
    assert not out.exists()
