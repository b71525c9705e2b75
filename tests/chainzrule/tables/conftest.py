import pytest


@pytest.fixture
def file(tmp_path):
    """Returns a function that writes text to a file, with no newline translation, and returns its path."""

    def save(text, name="table.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save
