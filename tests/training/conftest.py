import pytest

from tests.training.toy import PRESETS, Toy
from tilefuse.methods.presets import METHODS


@pytest.fixture(autouse=True)
def events(monkeypatch):
    """Makes the toy a method. What is put in this dict is called before the step of that number."""
    monkeypatch.setitem(METHODS, "toy", PRESETS)
    monkeypatch.setattr(Toy, "events", {})
    return Toy.events


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"
