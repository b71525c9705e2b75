"""The references are the other tests' oracle, so here they are compared with independent formulas."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def lightly(monkeypatch):
    """lightly's losses."""
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")  # some releases look for updates on import
    return pytest.importorskip("lightly.loss")
