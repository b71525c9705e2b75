"""The `emulator` fixture: the "cuda" back end on CPU tensors, with emulator.cpp in the place of a GPU."""

import importlib.util
import math
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tilefuse
from tests.cuda.sources import CSRC
from tilefuse import backends
from tilefuse.ops import library

GUARD = 512  # elements on each side of a tensor


def execute(spec):
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def emulated_module(tmp_path_factory):
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    if not shutil.which(compiler[0]):
        pytest.skip(f"needs a C++ compiler, and {compiler[0]} is not on PATH")
    folder = tmp_path_factory.mktemp("emulator")
    includes = [CSRC, Path(torch.__file__).parent / "include", sysconfig.get_path("include")]  # with pybind11
    compiler += ["-std=c++20", "-fPIC", "-fvisibility=hidden", *(f"-I{path}" for path in includes)]
    link = ["-shared", *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]
    # The bindings compile much sooner without optimisation.
    subprocess.run([*compiler, "-O1", "-c", Path(__file__).with_name("emulator.cpp")], cwd=folder, check=True)
    subprocess.run(
        [*compiler, *link, CSRC / "cuda/module.cpp", "emulator.o", "-o", "_cuda.so"], cwd=folder, check=True
    )
    return execute(importlib.util.spec_from_file_location("emulated._cuda", folder / "_cuda.so"))


@pytest.fixture
def emulator(emulated_module, monkeypatch):
    """Set `order` to choose the threads' order. `allocated` has what the launchers allocated."""
    state, buffers = SimpleNamespace(order=2, allocated=[]), []

    def between_guards(like, shape, dtype=None):
        buffers.append(torch.full((GUARD + math.prod(shape) + GUARD,), math.nan, dtype=dtype or like.dtype))
        state.allocated.append(buffers[-1][GUARD:-GUARD].view(shape))
        return state.allocated[-1]

    monkeypatch.setattr(tilefuse, "_cuda", emulated_module, raising=False)
    launchers = execute(importlib.util.find_spec("tilefuse.backends.cuda.dual_stream"))  # a copy of its own
    launchers._current_stream = lambda _: state.order
    library._all_plain()  # caches its lookup of the native launchers before they are replaced
    monkeypatch.setattr(backends, "launchers", lambda *_: launchers)
    monkeypatch.setattr(backends, "unavailable", lambda *_: None)
    monkeypatch.setattr(torch.Tensor, "new_empty", between_guards)
    torch.manual_seed(0)
    with tilefuse.backend("cuda"):
        yield state
    for buffer in buffers:
        assert buffer[:GUARD].isnan().all(), "a kernel wrote before a tensor"
        assert buffer[-GUARD:].isnan().all(), "a kernel wrote past a tensor"
