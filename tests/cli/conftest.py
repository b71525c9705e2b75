import pytest

from tilefuse.cli import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Returns a function that runs a command line in an empty folder: (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(line.split()), *capsys.readouterr())
