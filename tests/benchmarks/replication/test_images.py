import numpy as np
import pytest
import torch

from benchmarks.replication import cifar10c, corruptions, images, mnist
from tilefuse.encoders import create_encoder, save_encoder

pytestmark = pytest.mark.usefixtures("unforced")


def tinted(labels):
    """uint8 (N, 32, 32, 3): red for class 0, and green for class 1."""
    noise = np.random.default_rng(len(labels)).integers(20, size=(len(labels), 32, 32, 3))
    return (noise + 200 * np.eye(3)[labels][:, None, None]).astype(np.uint8)


def tiny_encoder(seed=0):
    torch.manual_seed(seed)
    return create_encoder("resnet_32px", 32, channels=(8, 16, 16, 16), stem_width=8)


@pytest.fixture
def cifar(tmp_path):
    """The script, its data and its options."""
    (tmp_path / "clean").mkdir()
    for name, count in {"data_batch_1": 60, "test_batch": 4}.items():
        labels = np.arange(count) % 2
        planes = tinted(labels).transpose(0, 3, 1, 2).reshape(count, -1)
        np.column_stack([labels, planes]).astype(np.uint8).tofile(tmp_path / "clean" / f"{name}.bin")
    save_encoder(tiny_encoder(), tmp_path / "encoder")
    options = [f"--{name}={tmp_path / name}" for name in ("encoder", "cache")]
    return cifar10c, tmp_path / "clean", *options, "--image-size=32", "--seeds=1", "--max-epochs=3"


def test_without_the_official_files_noise_and_blur_stand_in(cifar, replicate, capsys):
    results = replicate(*cifar)
    assert results["rows"] == {"train": 48, "dev": 12, "test": 4}
    assert results["corruptions"] == ["gaussian_noise", "gaussian_blur"]
    assert results["models"]["ChainzRule"]["scores"]["clean"]["mean"] == 100
    assert capsys.readouterr().out.startswith("Noise and blur, in place of CIFAR-10-C, at 32 pixels")


def test_the_official_files_are_scored_by_severity(cifar, tmp_path, replicate):
    labels = np.tile([0, 1, 1], 5)
    np.save(tmp_path / "labels.npy", labels.astype(np.uint8))
    np.save(tmp_path / "snow.npy", tinted(labels))
    np.save(tmp_path / "fog.npy", tinted(np.r_[labels[:12], 1 - labels[12:]]))  # wrong at severity 5
    np.save(tmp_path / "spatter.npy", tinted(1 - labels))  # not of the benchmark
    results = replicate(*cifar, f"--corrupted={tmp_path}")
    scores = {name: x["mean"] for name, x in results["models"]["ChainzRule"]["scores"].items()}
    assert results["data"] == "CIFAR-10-C, 2 of its 15 corruptions"
    assert [scores[x] for x in ("snow", "fog", "corrupted")] == [100, 80, 90]
    assert [scores[f"severity_{x}"] for x in range(1, 6)] == [100, 100, 100, 100, 50]


def test_bad_official_files_are_refused_before_any_work(cifar, tmp_path, usage_error):
    command = *cifar, f"--corrupted={tmp_path}"
    assert "labels.npy" in usage_error(*command)
    np.save(tmp_path / "labels.npy", np.zeros(4, int))
    assert "5 equal severities" in usage_error(*command)
    np.save(tmp_path / "labels.npy", np.zeros(5, int))
    assert "holds none of" in usage_error(*command)
    np.save(tmp_path / "fog.npy", tinted([0] * 4))
    assert "an image for each label" in usage_error(*command)
    (tmp_path / "fog.npy").write_bytes((tmp_path / "fog.npy").read_bytes()[:500])
    assert "fog.npy is truncated" in usage_error(*command)
    assert not (tmp_path / "cache").exists()


def test_noise_has_its_deviation_and_blur_keeps_images_and_channels_apart():
    pixels = np.full((20, 32, 32, 3), 128, np.uint8)
    noisy = [x for _, x, _ in corruptions.noise_and_blur(pixels, None)][:5]
    assert [x.std() / 255 for x in noisy] == pytest.approx([0.04, 0.06, 0.08, 0.09, 0.10], rel=0.02)
    pixels[:] = 0
    pixels[1, 16, 16, 2] = 255
    *_, (_, blurred, _) = corruptions.noise_and_blur(pixels, None)
    assert blurred[1, 16, 16, 2] == round(255 / (2 * np.pi))
    assert blurred.sum() == blurred[1, ..., 2].sum()


def test_features_are_cached_by_weights_size_and_pixels(tmp_path):
    for seed, size, label in [(0, 32, 0), (0, 32, 0), (1, 32, 0), (0, 16, 0), (0, 32, 1)]:
        images.cached_features(tiny_encoder(seed), tinted([label]), size, tmp_path)
    assert len(list(tmp_path.iterdir())) == 4


def test_dreg_lowers_the_peak_gradient_on_idx_files(tmp_path, replicate):
    for prefix, count in {"train": 40, "t10k": 10}.items():
        labels = np.arange(count, dtype=np.uint8) % 2
        for kind, values in {"images-idx3": tinted(labels)[:, :6, :6, 0], "labels-idx1": labels}.items():
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            (tmp_path / f"{prefix}-{kind}-ubyte").write_bytes(header + values.tobytes())
    results = replicate(mnist, tmp_path, "--seeds=2", "--epochs=30")
    ours, without = (results["models"][name] for name in (mnist.OURS, mnist.ABLATION))
    assert ours["accuracy"]["values"] == without["accuracy"]["values"] == [100, 100]
    reduction = 100 - 100 * np.divide(ours["peak"]["values"], without["peak"]["values"])
    assert results["peak_reduction_percent"][mnist.ABLATION]["values"] == pytest.approx(reduction, abs=1e-4)
    assert reduction.min() > 0


def test_the_peak_is_the_largest_jacobian_norm():
    scores = mnist.scores(torch.square, torch.tensor([[3.0, 4.0], [1.0, 0.0]]), torch.tensor([1, 1]))
    assert (scores["accuracy"], scores["peak"], scores["mean"]) == (50, 10, 6)
