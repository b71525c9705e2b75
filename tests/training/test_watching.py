"""The kNN score, the export at each checkpoint, extending a run, and the trackers."""

import contextlib
import json
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from tests.training.toy import IMAGES, contents, log_of, outcome, run, send
from tilefuse.data import open_data
from tilefuse.encoders import load_encoder
from tilefuse.training.monitor import KnnMonitor

LABELLED = TensorDataset(IMAGES, torch.arange(len(IMAGES)) % 3)


def test_the_knn_score_is_logged_when_due_and_changes_no_bit(out, tmp_path):
    run(out, LABELLED, steps=45, knn_every=20)
    run(tmp_path / "unscored", LABELLED, steps=45, knn_every=0)
    assert [entry["step"] for entry in log_of(out) if "knn" in entry] == [20, 40, 45]
    assert outcome(out) == outcome(tmp_path / "unscored")
    assert not any("knn" in entry for entry in log_of(tmp_path / "unscored"))


@pytest.mark.parametrize(("labels", "score"), [([0, 0, 1, 1, 2, 2], 100), ([0, 1, 1, 2, 2, 0], 0)])
def test_an_image_is_not_its_own_neighbour(labels, score):
    twins = torch.eye(3).repeat_interleave(2, 0)[..., None, None].expand(-1, -1, 8, 8)
    encoder = nn.Flatten()
    encoder.pretrained_cfg = {"input_size": (3, 8, 8)}
    images = open_data(TensorDataset(twins, torch.tensor(labels))).train
    assert KnnMonitor.for_images(images, 8).score(encoder, torch.device("cpu")) == score


def test_an_encoder_that_cannot_be_scored_still_trains(out, monkeypatch, capsys):
    monkeypatch.setattr("tilefuse.training.monitor.encode_batches", lambda *_: torch.ones(2) @ torch.ones(3))
    assert run(out, LABELLED, steps=20, knn_every=10, quiet=False).steps == 20
    assert capsys.readouterr().out.count("No more kNN scores") == 1


def test_the_score_starts_no_worker_in_a_run_that_has_none(out, monkeypatch):
    monkeypatch.setattr("tilefuse.data.streaming._default_workers", lambda *_: 1 / 0)
    run(out, LABELLED, steps=1, workers=0)
    assert "knn" in log_of(out)[0]


def test_an_unfinished_run_has_its_last_checkpoints_encoder(out, events):
    events[3] = send()
    with contextlib.suppress(KeyboardInterrupt):
        run(out)
    saved = load_file(out / "checkpoint.safetensors")
    assert (out / "encoder/model.safetensors").exists()
    assert all(x.equal(saved[f"method/encoder.{name}"]) for name, x in load_encoder(out).state_dict().items())


@pytest.mark.parametrize(("length", "steps"), [({"steps": 24}, 24), ({"epochs": 8}, 24)])
def test_a_finished_run_is_extended_with_a_new_warm_up_and_resumes_exactly(
    length, steps, out, tmp_path, events
):
    for folder in (out, tmp_path / "stopped"):
        run(folder, steps=12)
    before = log_of(out)
    assert run(out, resume=True, **length).steps == steps
    assert log_of(out)[:12] == before
    rates = [entry["learning_rate"] for entry in log_of(out)[12:]]
    assert rates[0] < rates[1] < rates[2] > rates[-1]

    events[15] = send()
    with contextlib.suppress(KeyboardInterrupt):
        run(tmp_path / "stopped", resume=True, **length)
    events.clear()
    run(tmp_path / "stopped", resume=True)
    assert outcome(tmp_path / "stopped") == outcome(out)


def test_a_run_is_not_shortened_nor_extended_without_its_checkpoint(out):
    run(out, steps=6)
    (out / "checkpoint.safetensors").unlink()
    before = contents(out)
    with pytest.raises(ValueError, match="only a greater length extends it"):
        run(out, resume=True, epochs=2)
    with pytest.raises(ValueError, match=r"checkpoint.safetensors is gone"):
        run(out, resume=True, steps=7)
    assert contents(out) == before


@pytest.fixture
def mlflow(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    import mlflow

    return mlflow


def test_mlflow_gets_the_settings_and_one_history_across_a_resume(out, mlflow):
    run(out, steps=10, log_with="mlflow")
    run(out, steps=20, resume=True)
    run_id = json.loads((out / "run.json").read_text())["trackers"]["mlflow"]
    history = mlflow.MlflowClient().get_metric_history(run_id, "loss")
    assert [(x.step, x.value) for x in history] == [(x["step"], x["loss"]) for x in log_of(out)[9::10]]
    assert mlflow.get_run(run_id).data.params["batch_size"] == "8"


def test_a_tracker_that_fails_does_not_end_the_run(out, mlflow, monkeypatch, capsys):
    monkeypatch.setattr(mlflow, "log_metrics", lambda *_, **__: 1 / 0)
    assert run(out, steps=20, log_with=["mlflow"], quiet=False).steps == 20
    assert capsys.readouterr().out.count("No longer logging to mlflow") == 1


def test_wandb_logs_offline(out, tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CONSOLE": "off",
        "SILENT": "true",
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    run(out, steps=10, log_with=["wandb", "tensorboard"])
    wandb.teardown()
    run_id = json.loads((out / "run.json").read_text())["trackers"]["wandb"]
    (file,) = tmp_path.glob(f"wandb/offline-run-*/run-{run_id}.wandb")
    assert repr(log_of(out)[-1]["loss"]).encode() in file.read_bytes()


def test_a_missing_or_unknown_tracker_is_named_before_any_step(out, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ModuleNotFoundError, match=r"tilefuse\[wandb\]"):
        run(out, log_with="wandb")
    with pytest.raises(ValueError, match="log_with must be one of"):
        run(out, log_with="comet")
    assert not out.exists()
