import pytest
import torch
from PIL import Image

from tests.data.samples import noise
from tilefuse.encoders import create_encoder, save_encoder


def test_it_reports_the_groups_and_writes_the_rest(command, tmp_path):
    torch.manual_seed(0)
    save_encoder(create_encoder("resnet_32px", 32), tmp_path / "run/encoder")
    (tmp_path / "photos").mkdir()
    for name in ("a.png", "[red]a\x1b.png"):
        Image.fromarray(noise(32, 32, 3)).save(tmp_path / "photos" / name)
    Image.new("RGB", (32, 32), "blue").save(tmp_path / "photos/b.png")
    status, output, _ = command("dedup photos --encoder run --threshold 1 --out clean")
    assert status == 0
    assert output.splitlines() == [
        "keep a.png",
        "  1.000 [red]a\\x1b.png",
        "Kept: 2. Near-duplicates: 1. Groups: 1. Unreadable: 0.",
        "The kept images are linked in clean.",
    ]
    assert sorted(x.name for x in (tmp_path / "clean").iterdir()) == ["a.png", "b.png", "duplicates.json"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent --encoder run", "absent is not a folder"),
        ("empty --encoder run", "empty holds no image files"),
        (". --encoder run", "run is neither a folder nor"),
        (". --encoder run --copy", "--copy needs --out"),
        (". --encoder run --device tpu", "'auto', 'cpu'"),
        (". --encoder run --threshold 0", "threshold is a cosine"),
    ],
)
def test_a_usage_error_is_one_line(command, tmp_path, line, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "a.png").touch()
    status, output, errors = command(f"dedup {line}")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors
