from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton is not installed")

import triton.language as tl  # noqa: E402

from tests.kernels.case import float32_precision  # noqa: E402
from tilefuse.backends.tuning.file import Winners  # noqa: E402
from tilefuse.kernels import autotuning, info_nce, launch, nt_xent  # noqa: E402
from tilefuse.kernels.launch import Settings, Table, recording  # noqa: E402
from tilefuse.opinfo.core import empty  # noqa: E402

TABLE = Table(Settings(ROWS=16), sm_89=Settings(ROWS=32), sm_90=Settings(8, 3, ROWS=128))


@triton.jit
def idle(x, ROWS: tl.constexpr, PRECISION: tl.constexpr):
    pass


def planned(architecture, rows=1000, **constants):
    with recording(architecture) as launches:
        launch.launch(idle, lambda s: (1, launch.ceil_div(rows, s["ROWS"])), TABLE, empty(1), **constants)
    return launches[0]


@pytest.mark.parametrize(("architecture", "programs"), [("sm_89", 32), ("sm_80", 32), ("sm_90", 8)])
def test_settings_come_from_the_chip_or_the_next_smaller(architecture, programs):
    assert planned(architecture).grid == (1, programs)


def test_a_constant_overrides_the_table():
    assert planned("sm_90", ROWS=500).grid == (1, 2)


def test_a_grid_beyond_the_limit_is_refused():
    with pytest.raises(ValueError, match="too large for idle"):
        planned("sm_90", rows=128 * 65536)


def test_rows_wider_than_a_tile_are_refused_and_not_cut_short():
    a = empty(2, 2**20 + 1)
    with recording("sm_90"), pytest.raises(ValueError, match="at most 1048576 wide"):
        nt_xent.forward(a, a, 0.1, "mean", False)


def test_more_rows_than_32_bits_can_count_are_refused():
    query, queue = empty(2, 16), empty(2**30 + 1, 16)
    with recording("sm_90"), pytest.raises(ValueError, match=r"at most 2\^30 rows"):
        info_nce.forward(query, query, queue, 0.1, 0, 0, False, True, False)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_float32_is_multiplied_as_torch_does(precision):
    with float32_precision(precision):
        assert planned("sm_90").keywords["PRECISION"] == precision


def test_autotuning_keeps_the_fastest_and_times_each_launch_once(monkeypatch):
    timed = []

    def seconds(trial):
        timed.append(trial)
        return (
            abs(trial.keywords["ROWS"] - 32) + trial.keywords["num_warps"] + 4 - trial.keywords["num_stages"]
        )

    monkeypatch.setenv("TILEFUSE_AUTOTUNE", "1")
    monkeypatch.setattr(autotuning, "_in_process", {})
    monkeypatch.setattr(autotuning, "gpu_seconds", seconds)
    best = Settings(4, 4, ROWS=32) | {"PRECISION": "ieee"}
    assert planned("sm_90").keywords == best
    assert len(timed) == 3 * 2 * 3
    assert (planned("sm_90").keywords, planned("sm_90").grid, len(timed)) == (best, (1, 32), 3 * 2 * 3)
    assert planned("sm_90", ROWS=500).keywords["ROWS"] == 500


def test_a_kernel_that_the_host_hides_keeps_its_settings():
    timed, expected = [], planned("sm_90").keywords
    with autotuning.searching(Winners(), lambda trial: timed.append(trial) or 3e-6):
        assert planned("sm_90").keywords == expected
    assert len(timed) == 1


def test_nothing_is_timed_in_a_graph_capture(monkeypatch):
    first, on_gpu = planned("sm_90"), mock.Mock(is_cuda=True, numel=lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with autotuning.searching(Winners(), lambda _: pytest.fail("timed")):
        assert autotuning.tuned(first, None, TABLE, on_gpu) is first


@pytest.mark.parametrize("queries", [1, 256, 4096])
def test_few_queries_with_a_long_queue_fill_an_h100(queries):
    query, queue = (empty(rows, 128, dtype=torch.bfloat16) for rows in (queries, 65536))
    with recording("sm_90") as launches:
        info_nce.forward(query, query, queue, 0.1, 0, 0, False, True, False)
    assert 128 <= launches[0].grid[0] <= 132
