"""Bad files, dying workers, foreign checkpoints and full disks, and the caller's state."""

import random
import resource
import shutil
import signal

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from tests.training.toy import IMAGES, log_of, outcome, run, send
from tilefuse.cli import main
from tilefuse.encoders import create_encoder, load_encoder, save_encoder
from tilefuse.evaluation import evaluate, features


@pytest.fixture
def photos(tmp_path):
    for index, pixels in enumerate(IMAGES):
        (tmp_path / f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(tmp_path / f"photos/{index % 2}/{index}.png")
    return tmp_path / "photos"


def damage(folder, count):
    for index in range(count):
        (folder / f"0/broken{index}.jpg").write_text("no image")


def test_mostly_unreadable_files_are_refused(photos, out):
    damage(photos, 30)
    with pytest.raises(
        ValueError, match=r"most of the images are unreadable: 30 of the 54 tried, such as .*broken"
    ):
        run(out, photos)
    assert not out.exists()


@pytest.mark.parametrize("workers", [0, 2])
def test_the_unreadable_files_that_are_named_are_counted(photos, out, workers, caplog):
    damage(photos, 5)
    summary = run(out, photos, steps=1, workers=workers, knn_every=0)
    assert summary.unreadable == caplog.text.count("skipping") == 5


def test_a_killed_worker_saves_the_run_and_has_a_status_of_its_own(photos, out, events, capsys, tmp_path):
    others = psutil.Process().children()
    events[2] = lambda _: [
        x.kill()
        for x in psutil.Process().children()
        if x not in others and "resource_tracker" not in str(x.cmdline())
    ]
    line = (
        f"train toy --data {photos} --device cpu --precision fp32 --steps 30 --knn-every 0 --workers 1 --out"
    )
    assert main([*line.split(), str(out)]) == 3
    (message,) = capsys.readouterr().err.splitlines()
    assert "a data worker was killed" in message
    assert f"{out}/checkpoint.safetensors holds step {len(log_of(out))}." in message
    events.clear()
    assert main([*line.split(), str(out), "--resume"]) == main([*line.split(), str(tmp_path / "whole")]) == 0
    assert outcome(out) == outcome(tmp_path / "whole")


def stopped(folder, events, **options):
    events[2] = send()
    with pytest.raises(KeyboardInterrupt):
        run(folder, **options)
    events.clear()
    return folder / "checkpoint.safetensors"


@pytest.mark.parametrize(
    ("options", "what"),
    [
        ({"seed": 1}, "seed"),
        ({"settings": {"learning_rate": 0.1}}, "learning_rate"),
        ({"data": IMAGES.flip(0)}, "data"),
    ],
)
def test_another_runs_checkpoint_is_refused(options, what, out, events, tmp_path):
    shutil.copy(stopped(tmp_path / "other", events, **options), stopped(out, events))
    with pytest.raises(ValueError, match=f"is of a run with another {what}$"):
        run(out, resume=True)


@pytest.mark.parametrize(
    "entry", ["method/head.2.weight", "optimizer/head.2.weight/exp_avg", "optimizer/head.2.weight/step"]
)
def test_a_checkpoint_whose_header_has_another_dtype_is_refused(entry, out, events):
    path = stopped(out, events)
    path.write_bytes(
        path.read_bytes().replace(
            f'"{entry}":{{"dtype":"F32"'.encode(), f'"{entry}":{{"dtype":"I32"'.encode()
        )
    )
    with pytest.raises(ValueError, match=r"damaged: .*head\.2\.weight.* is torch\.int32"):
        run(out, resume=True)


def test_the_callers_generators_are_left_as_they_were(out):
    def draws(work):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        work()
        return torch.rand(2).tolist(), random.random(), np.random.rand()

    assert draws(lambda: run(out, torch.utils.data.TensorDataset(IMAGES))) == draws(lambda: None)


def test_too_few_patches_get_a_warning(out, caplog):
    run(out, steps=1, settings={"image_size": 8})
    assert "patches" not in caplog.text
    run(out, steps=1, overwrite=True)
    assert "only 3×3 patches of 2 pixels: set image_size to 8 or more" in caplog.text


def test_a_full_disk_names_the_log(out, events):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    events[3] = lambda _: resource.setrlimit(
        resource.RLIMIT_FSIZE, ((out / "log.jsonl").stat().st_size, limits[1])
    )
    try:
        with pytest.raises(OSError, match=r"File too large: .*log\.jsonl"):
            run(out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_summary_and_a_path_serve_as_an_encoder_and_as_images(photos, out):
    summary = run(out, photos, steps=1)
    assert evaluate(summary, photos) == evaluate(out, photos)
    assert features(summary, str(photos))[0].shape == features(load_encoder(out), photos)[0].shape == (24, 2)


@pytest.mark.parametrize("part", ["whole", "layer2"])
def test_a_compiled_encoder_is_taken_as_the_plain_one(part, photos, tmp_path):
    plain = create_encoder("resnet_32px", 32, stem_width=4, channels=(8, 8, 8, 8)).eval()
    wrapped = load_encoder(plain)
    if part == "whole":
        wrapped = torch.compile(wrapped, backend="eager")
    else:
        wrapped.layer2 = torch.compile(wrapped.layer2, backend="eager")
    save_encoder(wrapped, tmp_path / "encoder")
    torch.testing.assert_close(load_encoder(tmp_path / "encoder").state_dict(), plain.state_dict())
    assert evaluate(wrapped, photos) == evaluate(plain, photos)
