import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.pans import write_frames
from tests.training.toy import IMAGES, contents, log_of, outcome, run, send, stop_in_step
from tilefuse.methods.presets import METHODS
from tilefuse.training import pretrain
from tilefuse.utils.files import STAGE

FORMAT_1 = Path(__file__).parent / "format_1"


def stop_after(step, out, events, number=signal.SIGINT, **options):
    events[step] = send(number)
    with pytest.raises(KeyboardInterrupt, match=f"stopped by {number.name}.* holds step {step}"):
        run(out, **options)
    events.clear()


@pytest.mark.parametrize(
    ("optimizer", "precision", "number"),
    [("adamw", "fp32", signal.SIGINT), ("sgd", "bf16", signal.SIGTERM), ("lars", "fp32", signal.SIGTERM)],
)
def test_a_signal_saves_its_step_and_resuming_ends_as_an_uninterrupted_run(
    tmp_path, out, events, optimizer, precision, number
):
    options = {"steps": 9, "seed": 5, "precision": precision, "settings": {"optimizer": optimizer}}
    handler = signal.getsignal(number)
    run(tmp_path / "uninterrupted", **options)
    stop_after(4, out, events, number, **options)
    assert signal.getsignal(number) == handler
    run(out, resume=True, precision="auto")
    assert outcome(out) == outcome(tmp_path / "uninterrupted")


@pytest.mark.parametrize("method", list(METHODS))
def test_every_method_keeps_all_that_it_needs_in_a_checkpoint(tmp_path, out, monkeypatch, method):
    options = {
        "steps": 4,
        "settings": {"batch_size": 16 if method == "moco" else 4},
        "device": "cpu",
        "precision": "fp32",
        "quiet": True,
    }
    data = IMAGES
    if method == "video-color":
        data = write_frames(tmp_path / "clip", 6)
        options["settings"] = {"image_size": 16, "bins": 4}
    monkeypatch.setattr("tilefuse.training.run.PICTURED_IMAGES", 1)
    pretrain(method, data, tmp_path / "uninterrupted", **options)
    with monkeypatch.context() as patch:
        stop_in_step(patch, 2)
        with pytest.raises(KeyboardInterrupt, match="holds step 2"):
            pretrain(method, data, out, **options)
    pretrain(method, data, out, resume=True, **options)
    assert outcome(out) == outcome(tmp_path / "uninterrupted")


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_kill_at_any_write_loses_nothing(tmp_path, out, monkeypatch, overwrite):
    """The folder as a kill would leave it is copied before each call that changes it."""
    if overwrite:
        run(out, steps=1, seed=1)
        old = outcome(out)
    copies, states = [], []

    def copying(call):
        def wrapper(*arguments, **options):
            if (state := contents(out)) not in states:
                states.append(state)
                copies.append(shutil.copytree(out, tmp_path / f"killed{len(copies)}"))
            return call(*arguments, **options)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("unlink",) if overwrite else ("replace", "fsync"):
            patch.setattr(os, name, copying(getattr(os, name)))
        run(out, steps=3, checkpoint_seconds=0, overwrite=overwrite)
    assert len(copies) >= (6 if overwrite else 15)
    for copy in copies:
        for half_written in (x for x in copy.glob(f"{STAGE}/**/*") if x.is_file()):
            os.truncate(half_written, half_written.stat().st_size // 2)
        run(copy, resume=True, steps=None if overwrite else 3)
        assert outcome(copy) == (old if overwrite else outcome(out))
        assert not list(copy.glob(f"{STAGE}/*"))


def test_what_was_logged_past_the_checkpoint_is_dropped(out, events):
    stop_after(4, out, events, steps=22)
    early = (out / "checkpoint.safetensors").read_bytes()
    stop_after(21, out, events, resume=True)
    (out / "checkpoint.safetensors").write_bytes(early)
    with (out / "log.jsonl").open("a") as log:
        log.write('{"step": 2')
    run(out, resume=True)
    assert [entry["step"] for entry in log_of(out)] == list(range(1, 23))
    curve = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [point.step for point in curve] == [10, 20, 22]


def test_resuming_starts_a_new_run_and_leaves_a_finished_one(out):
    first = run(out, steps=2, resume=True)
    (out / "checkpoint.safetensors").unlink()
    before = contents(out)
    assert run(out, steps=2, resume=True) == first
    assert contents(out) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "has seed 0, not 1"),
        ({"steps": 7}, "has length 6 steps, not 7 steps"),
        ({"epochs": 2}, "has length 6 steps, not 2 epochs"),
        ({"preset": "paper"}, "has preset tiny, not paper"),
        ({"settings": {"warmup": 0, "batch_size": 4}}, "has batch_size 8, not 4; warmup 0.25, not 0.0"),
        ({"data": IMAGES[1:]}, "data has changed. The run had 24 images.* has 23"),
        ({"data": IMAGES.flip(0)}, "data has changed"),
    ],
)
def test_resuming_names_what_differs(out, events, options, message):
    stop_after(2, out, events, steps=6)
    before = contents(out)
    with pytest.raises(ValueError, match=message):
        run(out, resume=True, **options)
    assert contents(out) == before


def test_resuming_in_another_precision_says_so(out, events, capsys):
    stop_after(2, out, events)
    run(out, resume=True, precision="bf16", quiet=False)
    assert "It had precision fp32: its weights will differ" in capsys.readouterr().out


def with_format_2(path):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file(load_file(path), path, metadata | {"tilefuse_format": "2"})


def with_a_flipped_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("checkpoint.safetensors", lambda path: os.truncate(path, 0), "is damaged"),
        ("checkpoint.safetensors", lambda path: os.truncate(path, path.stat().st_size - 1), "is damaged"),
        ("checkpoint.safetensors", lambda path: torch.save({}, path), "is damaged"),
        ("checkpoint.safetensors", lambda path: save_file({"x": torch.ones(1)}, path), "no format version"),
        ("checkpoint.safetensors", with_a_flipped_bit, "checksum is wrong"),
        ("checkpoint.safetensors", with_format_2, "has format 2.* upgrade"),
        ("run.json", lambda path: path.write_text('{"format": 2}'), "has format 2.* upgrade"),
        ("run.json", lambda path: os.truncate(path, 50), "is damaged"),
    ],
)
def test_a_damaged_or_newer_file_is_named_and_kept(out, name, spoil, message):
    shutil.copytree(FORMAT_1, out)
    spoil(out / name)
    (out / ".lock").touch()
    before = contents(out)
    with pytest.raises(ValueError, match=f"{name} .*{message}"):
        run(out, resume=True)
    assert contents(out) == before


def test_a_run_in_format_1_resumes(out, events):
    """The toy's run, stopped after 3 steps of 6. Never write it anew: users' runs stay as they are."""
    shutil.copytree(FORMAT_1, out)
    loaded = {}
    events[4] = lambda toy: loaded.update({f"method/{k}": x.clone() for k, x in toy.state_dict().items()})
    run(out, resume=True)
    saved = load_file(FORMAT_1 / "checkpoint.safetensors")
    assert {name for name in saved if name.startswith("method/")} == set(loaded)
    assert all(torch.equal(x, saved[name]) for name, x in loaded.items())
    assert [entry["step"] for entry in log_of(out)] == [1, 2, 3, 4, 5, 6]
    assert load_file(out / "checkpoint.safetensors")["optimizer/head.2.weight/step"] == 6
