"""The two settings that only matter on a GPU: autotuning, and TF32."""

import pytest

from tests.kernels.case import float32_precision
from tests.support.accuracy import assert_accurate
from tilefuse import check

pytestmark = pytest.mark.only_on("triton")


def test_autotuned_settings_are_as_accurate(device, monkeypatch):
    from tilefuse.kernels import autotuning

    monkeypatch.setenv("TILEFUSE_AUTOTUNE", "1")
    monkeypatch.setattr(autotuning, "_in_process", {})
    assert_accurate(check.poly_call(1500, 130).to(device))
    assert any(known.entries for known in autotuning._in_process.values())


@pytest.mark.parametrize("op", ["nt_xent", "info_nce-symmetric", "affinity_readout", "dual_stream"])
def test_tf32_is_used_when_torch_uses_it(device, op):
    call = check.sample(op).to(device)
    with float32_precision("ieee"):
        exact = call.results()
    with float32_precision("tf32"):
        rounded = call.results()
    errors = [float((rounded[name] - x).norm() / x.norm()) for name, x in exact.items() if x.ndim]
    assert 1e-5 < max(errors) < 1e-2
