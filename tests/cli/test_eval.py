import json
from pathlib import Path

import pytest
import torch

from tests.support.tints import tints, write_folder
from tilefuse.encoders import create_encoder, save_encoder


@pytest.fixture(autouse=True)
def run(command):
    """An unfinished run of seed 7 that has learned nothing, and images with no test part."""
    torch.manual_seed(7)
    save_encoder(create_encoder("vit_32px", 8, depth=1), "run/encoder")
    Path("run/run.json").write_text('{"format": 1, "seed": 7}')
    write_folder(Path("images"), *tints(15, seed=0, noise=60))


def test_json_is_one_object_and_the_baseline_is_the_runs_start(command, caplog):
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


def test_the_table_has_the_jsons_figures(command):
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
    ],
)
def test_a_refusal_is_one_line(line, cause, command):
    for folder, record in {"early": '{"seed": 0}', "damaged/encoder/..": "{"}.items():
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "run.json").write_text(record)
    status, output, error = command(f"eval {line} --json")
    assert (status, output, error.count("\n")) == (2, "", 1)
    assert cause in error
