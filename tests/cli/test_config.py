import json
from pathlib import Path

import numpy as np
import pytest

from tests.training.toy import IMAGES, PRESETS, outcome
from tilefuse.methods.presets import METHODS

CONFIG = """method = "toy"
data = "images.npz"
steps = 2
batch-size = 4
device = "cpu"

[settings]
betas = [0.8, 0.9]
final_weight_decay = "none"
warmup = 0.5
"""


@pytest.fixture(autouse=True)
def files(command, monkeypatch):
    monkeypatch.setitem(METHODS, "toy", PRESETS)
    np.savez("images.npz", images=IMAGES.numpy())
    Path("a.toml").write_text(CONFIG.replace("\n", "\r\n"), encoding="utf-8-sig")  # as Notepad saves it


def record(folder):
    return json.loads(Path(folder, "run.json").read_text())


def test_the_command_line_wins_over_the_file(command):
    assert command("train --config a.toml --out run --epochs 1 --set warmup=0.1 --set batch_size=12")[0] == 0
    expected = {"batch_size": 12, "betas": [0.8, 0.9], "final_weight_decay": None, "warmup": 0.1}
    assert {name: record("run")["settings"][name] for name in expected} == expected
    assert record("run")["length"] == {"epochs": 1}


@pytest.mark.parametrize("length", ["--steps 3", "--epochs 1"])
def test_a_runs_own_config_repeats_it(command, length):
    assert command(f"train --config a.toml --out run --seed 5 {length}")[0] == 0
    assert command("train --config run/config.toml --out again --device cpu")[0] == 0
    assert outcome(Path("again")) == outcome(Path("run"))
    assert command("train --config run/config.toml --out short --steps 1")[0] == 0
    assert record("short")["length"] == {"steps": 1}


def test_init_gets_its_defaults_over_the_config_of_a_run_from_scratch(command):
    assert command("train --config a.toml --out run")[0] == 0
    assert command("train --config run/config.toml --out next --init run --device cpu")[0] == 0
    assert (record("run")["settings"]["layer_decay"], record("next")["settings"]["layer_decay"]) == (1, 0.9)


def test_none_stays_a_word_where_a_setting_is_text(command):
    Path("b.toml").write_text('[settings]\nhead = "none"\n')
    assert command("train simclr --config b.toml --list-settings")[0] == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("steps = ", "is not TOML"),
        ("steps = 2.5", "--steps"),
        ("steps = [1]", "steps in b.toml must be one value"),
        ("warmup = 0.1", "a setting goes under [settings]"),
        ("settings = 1", "must be a table"),
        ("[settings]\nwarmpu = 0.1", "no setting 'warmpu'"),
    ],
)
def test_a_bad_file_gets_one_line(command, text, cause):
    Path("b.toml").write_text(text)
    status, _, error = command("train toy --config b.toml --data images.npz --out run")
    assert (status, error.count("\n")) == (2, 1)
    assert cause in error
