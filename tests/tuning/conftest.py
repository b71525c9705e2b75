import pytest

from tilefuse import backends
from tilefuse.backends.tuning import budget, file


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch, unforced):
    """The meta device stands for a GPU, with a tuning file and a budget that end with the test."""
    path = tmp_path / "tuning.json"
    monkeypatch.setenv("TILEFUSE_TUNING_FILE", str(path))
    monkeypatch.setattr(backends, "_TRITON_DEVICES", ("meta",))
    monkeypatch.setattr(budget, "_budget", 256 << 20)
    file.winners.cache_clear()
    yield path
    file.winners.cache_clear()
