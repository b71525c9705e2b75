"""The `target` fixture: a test that takes it runs once on each back end and instruction set.

TILEFUSE_BACKEND limits the run to one back end. With TILEFUSE_BACKEND=triton TRITON_INTERPRET=1 the Triton
kernels run on CPU tensors.
"""

import itertools

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from tests.support.interpreter import INTERPRETED, ONE_TILE, REDUNDANT_SAMPLES
from tilefuse import backends, check

MARKERS = {
    "big": "crosses the kernels' largest blocks; too slow for Triton's interpreter",
    "exhaustive": "left to `make test-exhaustive`, so that `make test` stays short",
    "narrow": "a dual stream narrow enough to run on the CUDA C++ back end too",
    "only_on(*backends)": "runs only on the targets of these back ends",
    "above_kernels": "tests the Python above the kernels: like per_backend, and skipped in the interpreter",
    "per_backend": "does not depend on the instruction set, so it runs only on the best one",
    "unpoisoned": "runs without PyTorch's deterministic mode, which fills torch.empty with NaN",
    "samples(*names)": "runs only on these entries of check.SAMPLES",
}

# Examples are slow in Triton's interpreter, and on a GPU each compiles its own kernels.
COSTLY_EXAMPLES = INTERPRETED or torch.cuda.is_available()
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=4 if COSTLY_EXAMPLES else 25,
    phases=[Phase.explicit, Phase.generate] if COSTLY_EXAMPLES else list(Phase),
    suppress_health_check=[
        HealthCheck.function_scoped_fixture,
        HealthCheck.differing_executors,
        HealthCheck.too_slow,
    ],
)
settings.load_profile("seeded")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_generate_tests(metafunc):
    if "target" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker
    targets = [x for x in check.targets() if not marker("only_on") or x.backend in marker("only_on").args]
    if marker("per_backend") or marker("above_kernels"):
        targets = [next(same) for _, same in itertools.groupby(targets, lambda x: x.backend)]
    if "sample_name" in metafunc.fixturenames:
        names = marker("samples").args if marker("samples") else check.SAMPLES
        names = [name for name in names if not (INTERPRETED and name in REDUNDANT_SAMPLES)]
        pairs = [(x, name) for name in names for x in targets if x.has(name.partition("-")[0])]
        metafunc.parametrize(("target", "sample_name"), pairs, indirect=["target"], ids=str)
    else:
        targets = [x for x in targets if x.backend != "cuda" or marker("narrow")]
        metafunc.parametrize("target", targets, indirect=True, ids=str)


@pytest.fixture
def target(request):
    """Forces a back end, seeds the generator, and fills `torch.empty` with NaN to expose missed writes."""
    marker = request.node.get_closest_marker
    if INTERPRETED and (marker("big") or marker("above_kernels")):
        pytest.skip("left out of Triton's interpreter, which is slow")
    torch.default_generator.manual_seed(0)
    # The public switch imports the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(not marker("unpoisoned"), warn_only=True)
    with request.param.forced():
        yield request.param
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture
def device(target):
    return target.device


@pytest.fixture
def call(sample_name, device):
    """Each of `check.SAMPLES` on each target that has its op, in float32."""
    sizes = ONE_TILE.get(sample_name, {"batch": 3}) if INTERPRETED else {}
    return check.sample(sample_name, **sizes).to(device)


@pytest.fixture
def unforced(monkeypatch):
    """Lets the ops choose their back end, whatever TILEFUSE_BACKEND says."""
    monkeypatch.setattr(backends._forced, "name", None)


@pytest.fixture(params=[1, 2, 3, 7])
def each_thread_count(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)
