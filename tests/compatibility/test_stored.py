"""What a release stored opens whole. Table models have their fixtures in tests/chainzrule/tables/format_1."""

import json
import pickle
import shutil
from unittest import mock

import numpy as np
import pytest
from safetensors.torch import load_file

from tests.compatibility import stored
from tests.methods import small
from tests.tracking.clips import Colors, write_squares
from tests.training.toy import log_of
from tilefuse.encoders import creation, load_encoder
from tilefuse.methods import settings_for
from tilefuse.tracking import track

# Processors round differently, so the bits cannot be stored.
TOLERANCE = {"rel": 1e-3, "abs": 1e-5}
RELEASED = [name for name in small.OPTIONS if name != "distill"]


def losses_of(release, method):
    return pytest.approx(json.loads((release / "losses.json").read_text())[method], **TOLERANCE)


@pytest.mark.parametrize("method", RELEASED)
def test_a_stopped_run_resumes_to_the_losses_that_the_release_reached(release, method, tmp_path):
    out = shutil.copytree(release / "runs" / method, tmp_path / "run")
    assert len(log_of(out)) == stored.STOPPED_AFTER
    stored.run(method, out, resume=True)
    assert [entry["loss"] for entry in log_of(out)] == losses_of(release, method)


@pytest.mark.parametrize("method", RELEASED)
def test_a_new_run_with_the_same_seed_and_settings_has_the_releases_losses(release, method, tmp_path):
    settings = json.loads((release / "runs" / method / "run.json").read_text())["settings"]
    del settings["epochs"]
    stored.run(method, tmp_path / "run", settings=settings, steps=stored.STEPS)
    assert [entry["loss"] for entry in log_of(tmp_path / "run")] == losses_of(release, method)


def test_a_stopped_run_that_has_only_a_checkpoint_is_a_source(release):
    with mock.patch.dict(creation.SMALL, small.ENCODERS):
        encoder = load_encoder(release / "runs/dino")
    saved = load_file(release / "runs/dino/checkpoint.safetensors")
    assert all(x.equal(saved[f"method/average.{name}"]) for name, x in encoder.state_dict().items())


@pytest.mark.parametrize("method", stored.EXPORTED)
def test_an_exported_encoder_gives_the_same_features(release, method):
    expected = json.loads((release / "features.json").read_text())[method]
    found = stored.features(load_encoder(release / "encoders" / method))
    assert found == pytest.approx(expected, **TOLERANCE)


@pytest.mark.filterwarnings("ignore:Trying to unpickle")  # scikit-learn's, of its own versions
def test_pickled_estimators_predict_as_they_did(release):
    pairs = pickle.loads((release / "estimators.pickle").read_bytes())
    assert len(pairs) == 3
    for estimator, expected in pairs:
        found = getattr(estimator, "predict_proba", estimator.predict)(stored.ROWS)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_a_tracking_record_still_tells_its_own_files_from_the_users(release, tmp_path):
    out = shutil.copytree(release / "tracked", tmp_path / "tracked")
    write_squares(tmp_path, 2)
    (out / "notes.txt").write_text("mine")
    track(Colors(), tmp_path / "frames", out, mask=tmp_path / "truth/f8.png")
    assert (release / "tracked/f10.png").exists()
    assert not (out / "f10.png").exists()
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("as_object", [False, True], ids=["by name", "as settings"])
@pytest.mark.parametrize("method", ["simclr", "moco", "dino", "dinov2", "rotation"])
def test_a_run_of_a_paper_preset_that_has_changed_keeps_its_settings(release, method, as_object, tmp_path):
    """The stored settings are the small run's own: only those that the release lacked come from elsewhere."""
    out = shutil.copytree(release / "runs" / method, tmp_path / "run")
    record = json.loads((out / "run.json").read_text())
    settings = settings_for(method, "paper", **record["settings"])
    names = {"method": type(settings).__name__, "preset": "custom"} if as_object else {"preset": "paper"}
    (out / "run.json").write_text(json.dumps(record | names))
    with mock.patch.dict(creation.SMALL, small.ENCODERS):
        if not as_object:
            load_encoder(out)
            with pytest.raises(ValueError, match=r"the run has lr_gamma 0\.1, not 0\.5"):
                stored.run(method, out, resume=True, settings={"lr_gamma": 0.5})
        stored.run(settings if as_object else method, out, resume=True)
    assert [entry["loss"] for entry in log_of(out)] == losses_of(release, method)
