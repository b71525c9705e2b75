import json
from pathlib import Path

import pytest
import torch

from tests.support.shapes import write_coco
from tests.support.tints import tints, write_folder
from tilefuse.encoders import create_encoder, save_encoder
from tilefuse.encoders.sources import run_record
from tilefuse.evaluation import layers
from tilefuse.evaluation.dense import fitting


@pytest.fixture(autouse=True)
def run(command):
    """An unfinished run of seed 7 that has learned nothing, and images with no test part."""
    torch.manual_seed(7)
    save_encoder(create_encoder("vit_32px", 8, depth=1), "run/encoder")
    Path("run/run.json").write_text('{"format": 1, "seed": 7}')
    write_folder(Path("images"), *tints(15, seed=0, noise=60))


def test_json_is_one_object_and_the_baseline_has_the_runs_initial_weights(command, caplog):
    Path("images/a/broken.png").write_bytes(b"no picture")
    before = {file: file.read_bytes() for file in Path("run").rglob("*.*")}
    status, output, _ = command("eval run --data images --protocol knn --curve curve.svg --json")
    result = json.loads(output)
    assert status == 0
    assert result["sizes"] == {"train": 72, "labelled": 72, "validation": 72, "scored": 18}
    assert [point["fraction"] for point in result["curve"]] == [0.01, 0.03, 0.1, 0.3, 1]
    assert 100 / 6 < result["top1"] < 100
    for point in result["curve"]:
        assert point["untrained"] == {key: point[key] for key in ("top1", "top5", "settings")}
    assert "broken.png" in caplog.text
    assert "broken.png" in result["unreadable"][0]["name"]
    assert "Top-5 accuracy" in Path("curve.svg").read_text()
    assert before == {file: file.read_bytes() for file in Path("run").rglob("*.*")}


def test_the_table_matches_the_json(command):
    Path("images/a/broken.png").write_bytes(b"no picture")
    line = "eval run/encoder --data images --fraction 0.5 --fraction 1"
    result, (status, output, _) = json.loads(command(f"{line} --json")[1]), command(line)
    rows = [" ".join(row.split()) for row in output.splitlines()]
    assert status == 0
    assert rows[5].startswith(f"72 (100%) trained {result['top1']:.1f}% {result['top5']:.1f}% k ")
    assert rows[6].startswith(f"untrained {result['untrained']['top1']:.1f}%")
    assert "Pretraining may have seen" in output
    assert "Unreadable images skipped: 1." in output
    assert "untrained" not in command(f"{line} --no-untrained --validation")[1]


def test_a_run_under_the_home_folder_keeps_its_seed(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert run_record("~/run")["seed"] == 7


def table(output):
    return [" ".join(row.split()) for row in output.splitlines()]


def test_layers_has_a_row_and_a_point_for_each_block(command, monkeypatch):
    monkeypatch.setattr(layers, "FEATURES", 96)
    monkeypatch.setattr(layers.Linear, "min_validation_size", 1)
    line = "eval run --data images --protocol layers"
    result, (status, output, _) = json.loads(command(f"{line} --json")[1]), command(f"{line} --curve a.svg")
    (layer,) = result["layers"]
    assert status == 0
    assert layer["untrained"] == {key: layer[key] for key in ("top1", "top5", "settings")}
    assert table(output)[3] == f"72 (100%) 1 blocks.0 96×1×1 {layer['top1']:.1f}% {layer['top1']:.1f}%"
    assert "blocks.0" in Path("a.svg").read_text()


@pytest.mark.parametrize(("task", "keys"), [("segmentation", ["miou"]), ("detection", ["map", "map50"])])
def test_a_dense_task_prints_its_scores_and_shows_class_names_literally(task, keys, command, monkeypatch):
    monkeypatch.setattr(fitting, "search_learning_rate", lambda score: 1e-3)
    monkeypatch.setattr(fitting, "BATCH_SIZE", 2)
    for path in write_coco(Path("coco"), 3, 2).glob("annotations/*"):
        path.write_text(path.read_text().replace("green", "$_$[red]"))
    line = f"eval run --data coco --protocol {task} --epochs 1 --freeze 1 --fraction 1 --image-size 24"
    result = json.loads(command(f"{line} --json")[1])
    status, output, _ = command(f"{line} --predictions a.svg --curve b.svg")
    assert (status, result["image_size"], result["freeze"]) == (0, 24, 1)
    cells = " ".join(f"{result[key]:.1f}%" for key in keys)
    assert table(output)[3] == f"3 (100%) trained {cells} learning_rate 0.001, steps 2"
    trained, untrained = (x["per_class"]["$_$[red]"] for x in (result, result["untrained"]))
    assert f"$_$[red] {trained:.1f}% {untrained:.1f}%" in table(output)
    assert "$_$[red]" in Path("a.svg").read_text()
    assert "from scratch" in Path("b.svg").read_text()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("nowhere --data images", "nowhere is neither a folder nor"),
        ("images --data images", "holds no encoder"),
        ("early --data images", "no encoder yet"),
        ("damaged --data images", "gives no seed"),
        ("run --data nowhere", "cannot read nowhere"),
        ("run --data images/a", "no labels"),
        ("run --data images --curve a.png --neighbours ./a.png", "would overwrite"),
        ("run --data images --neighbours run/run.json", "must end in .png"),
        ("run --data images --protocol detection", "neither Pascal VOC's layout"),
        ("run --data images --protocol detection --curve a.png --predictions a.png", "would overwrite"),
        ("run --data images --predictions a.png", "only segmentation, detection and instances"),
        ("run --data images --protocol finetune --freeze 2", "freeze is 2, but"),
    ],
)
def test_a_usage_error_is_one_line(line, cause, command):
    for folder, record in {"early": '{"seed": 0}', "damaged/encoder/..": "{"}.items():
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "run.json").write_text(record)
    status, output, error = command(f"eval {line} --json")
    assert (status, output, error.count("\n")) == (2, "", 1)
    assert cause in error
