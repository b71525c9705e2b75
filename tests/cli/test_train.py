import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.training.toy import PRESETS, Toy, contents, outcome, send
from tilefuse.cli.train import _METHODS
from tilefuse.methods.presets import METHODS

TRAIN = "train toy --data photos --out run --device cpu"


@pytest.fixture(autouse=True)
def photos(command, monkeypatch):
    monkeypatch.setitem(METHODS, "toy", PRESETS)
    Path("photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (12, 20, 24, 3), np.uint8)):
        Image.fromarray(pixels).save(f"photos/{index}.png")


def test_a_run_prints_plain_progress_what_it_skipped_and_what_to_do_next(command):
    Path("photos/torn.png").write_bytes(Path("photos/0.png").read_bytes()[:100])
    line = "train toy --data photos --out [b]run --epochs 3 --seed 2 --batch-size 13 --set betas=.8,0.9"
    status, output, _ = command(f"{line} --set final-weight-decay=none --set optimizer=sgd")
    assert status == 0
    assert "\x1b" not in output
    assert "at 6 pixels on 13 images" in output
    assert "100%  step 3  loss" in output
    assert "images/s. Unreadable images: 1." in output
    assert output.endswith("a subfolder a class: tilefuse eval '[b]run' --data DIR --protocol knn\n")
    record = json.loads(Path("[b]run/run.json").read_text())
    wanted = {"batch_size": 13, "betas": [0.8, 0.9], "final_weight_decay": None, "optimizer": "sgd"}
    assert ({name: record["settings"][name] for name in wanted}, record["seed"]) == (wanted, 2)


def test_labelled_images_get_a_next_step_that_runs_as_it_is_printed(command):
    for index in range(12):
        os.renames(f"photos/{index}.png", f"photos/{'ab'[index % 2]}/{index}.png")
    last = command(TRAIN)[1].splitlines()[-1]
    assert last == "Next: tilefuse eval run --data photos --protocol knn"
    assert command(last.removeprefix("Next: tilefuse "))[0] == 0


def test_small_files_train_as_the_same_array_does(command):
    pixels = np.random.default_rng(0).integers(0, 256, (10, 6, 6, 3), np.uint8)
    np.savez("small.npz", images=pixels)
    Path("small").mkdir()
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(f"small/{index}.png")
    assert (
        command("train toy --data small --out a")[0] == command("train toy --data small.npz --out b")[0] == 0
    )
    assert outcome(Path("a")) == outcome(Path("b"))


def test_a_terminal_gets_a_bar(command, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    status, output, _ = command(TRAIN)
    assert status == 0
    assert "━" in output
    assert "100%  step 2" in output


@pytest.mark.parametrize("method", list(METHODS))
def test_every_listed_setting_can_be_set_as_it_is_listed(command, method):
    *_, preset = METHODS[method]
    status, listing, _ = command(f"train {method} --preset {preset} --list-settings")
    rows = [row for row in map(str.split, listing.splitlines()) if len(row) == 2][1:]
    assert (status, len(rows)) == (0, len(vars(METHODS[method][preset])))
    assignments = " ".join(f"--set {name}={value}" for name, value in rows)
    assert command(f"train {method} --list-settings {assignments}") == (0, listing, "")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--data missing", "missing"),
        ("--out photos/0.png", "0.png is not a folder"),
        ("--out photos/0.png/run", "0.png is not a folder"),
        ("--out photos", "not a run's folder"),
        ("--preset huge", "no preset 'huge'"),
        ("--steps 0", "steps"),
        ("--epochs 0", "epochs"),
        ("--minutes nan", "minutes"),
        ("--steps 1 --epochs 1", "one of epochs, steps and minutes"),
        ("--seed -1", "seed"),
        ("--seed 4294967296", "seed"),
        ("--resume", "give one of them"),
        ("--encoder resnet19", "resnet19"),
        ("--batch-size 0", "batch_size"),
        ("--batch-size 4 --set batch_size=8", "batch_size is given twice"),
        ("--set warmup", "NAME=VALUE"),
        ("--set warmup=", "warmup must be"),
        ("--set warmup=soon", "warmup must be"),
        ("--set steps=3", "no setting 'steps'"),
        ("--device tpu", "'cpu'"),
        ("--device cuda:99", "cuda:99"),
        ("--precision fp8", "'bf16'"),
        ("--precision fp16", "needs a GPU"),
        ("--workers -1", "workers"),
        ("--checkpoint-seconds nan", "checkpoint_seconds"),
    ],
)
def test_a_bad_option_gets_one_line_and_changes_no_file(command, tmp_path, options, cause):
    before = contents(tmp_path)
    status, output, errors = command(f"{TRAIN} --overwrite {options}")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert cause in errors
    assert contents(tmp_path) == before


def test_the_method_the_data_and_the_folder_are_needed(command):
    assert "the methods are simclr" in command("train byol --data photos --out run")[2]
    assert command("train mae --out run") == (2, "", "tilefuse: Missing option '--data'.\n")
    assert command("train mae --data photos") == (2, "", "tilefuse: Missing option '--out'.\n")


@pytest.mark.parametrize(
    ("event", "status", "cause"),
    [
        (send(signal.SIGINT), 130, "Add --resume"),
        (send(signal.SIGTERM), 143, "Add --resume"),
        (lambda toy: setattr(toy, "loss_factor", torch.nan), 1, "the loss is nan at step 1"),
    ],
)
def test_a_stop_has_its_status_and_one_line(command, monkeypatch, event, status, cause):
    monkeypatch.setattr(Toy, "events", {1: event})
    got, _, errors = command(TRAIN)
    assert (got, errors.count("\n")) == (status, 1)
    assert cause in errors


def test_a_process_holds_its_folder_and_once_killed_resumes_to_the_same_weights(command):
    line = "train simclr --data photos --steps 12 --batch-size 4 --image-size 16 --device cpu --resume"
    arguments = f"{line} --out killed --checkpoint-seconds 0 --workers 1".split()
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen([sys.executable, "-m", "tilefuse", *arguments], env=environment) as process:
        try:
            while process.poll() is None and not Path("killed/checkpoint.safetensors").exists():
                time.sleep(0.01)
            process.send_signal(signal.SIGSTOP)
            assert "another process is training into killed" in command(f"{line} --out killed")[2]
        finally:
            process.kill()
    assert "Resuming after step" in command(f"{line} --out killed")[1]
    assert command(f"{line} --out uninterrupted")[0] == 0
    assert outcome(Path("killed")) == outcome(Path("uninterrupted"))


def test_the_help_names_every_method():
    assert set(re.findall(r"[\w-]+", _METHODS)) - {"or"} == set(METHODS) - {"toy"}
