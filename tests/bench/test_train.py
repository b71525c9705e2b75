"""`tilefuse bench train`. Most trials run in this process: a new one spends seconds on its imports."""

import dataclasses
import json
import os
import sys
import time

import pytest
import torch
from PIL import Image
from torch import nn

from tests.support.calls import Launches
from tilefuse.bench.memory import resident_peak_works
from tilefuse.bench.train import largest_batch, lightly_recipes, loops, runner, split, tables
from tilefuse.bench.train.cases import CASES, select_cases
from tilefuse.bench.train.photos import find_photos, link_photos, write_photos
from tilefuse.bench.train.speed import Speed, measure_speed, union_length
from tilefuse.bench.train.trial import Trial, TrialError, run_in_process
from tilefuse.cli import main
from tilefuse.data.folders import Files
from tilefuse.methods import Method

pytestmark = pytest.mark.usefixtures("unforced")
CPU, MIB = torch.device("cpu"), 2**20


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    link_photos(write_photos(folder / "written", 2), folder / "photos", 8)
    return folder / "photos"


def trial_of(name, photos, **options):
    case = select_cases("cpu", [name])[0].with_batch_size(4)
    return Trial(case=case, photos=photos, device=CPU, precision="fp32", threads=1, workers=0, **options)


@pytest.mark.parametrize("name", ["simclr", "dino", "mae"])
def test_the_trainer_is_timed_and_every_part_of_its_step_is_found(name, photos):
    speed = measure_speed(trial_of(name, photos), 1e-6, detailed=True, quick=True)
    assert speed.images_per_second > 0
    assert list(speed.splits) == ["fused", "reference"]
    assert all(parts[part] > 0 for parts in speed.splits.values() for part in split.PARTS)


@pytest.mark.parametrize("name", ["simclr", "dino", "mae"])
def test_lightly_trains_as_many_weights_on_the_same_views_and_none_of_our_ops(name, photos):
    def weights(module):
        return sum(x.numel() for x in module.parameters() if x.requires_grad)

    trial, models = trial_of(name, photos, lightly=True), []
    with Launches() as launches:
        loops.train(trial, models.append)
    assert not launches.seen
    ours = trial.case.settings.build()
    assert weights(models[0]) == pytest.approx(weights(ours), rel=0.03)

    views = ours.views((torch.zeros(1, 3, 32, 32),), torch.Generator())
    theirs = lightly_recipes.build(name, trial.case.settings)[1](Image.new("RGB", (32, 32)))
    assert [x.shape for x in theirs] == [x.shape for batch in views if batch.ndim == 4 for x in batch]


def test_a_cached_trial_decodes_nothing_once_it_trains(photos, tmp_path, monkeypatch):
    trial, sides, read = trial_of("mae", photos, cache=tmp_path), [], Files.read
    loops.fill_cache(trial)
    monkeypatch.setattr(Files, "read", lambda self, row, side: sides.append(side) or read(self, row, side))
    loops.train(trial, lambda _: True, steps=2)
    assert 48 not in sides  # opening the folder looks at a few files, at other sizes
    loops.train(dataclasses.replace(trial, cache=None), lambda _: False)
    assert 48 in sides


def test_backward_time_goes_to_the_part_whose_forward_pass_it_undoes(monkeypatch):
    now, backends = [0], []

    def spend(seconds):
        now[0] += seconds

    def costing(x, forward, backward):
        spend(forward)
        (x := x.clone()).register_hook(lambda _: spend(backward))
        return x

    class Known(Method):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = nn.Linear(2, 2), nn.Linear(2, 2)

        def views(self, batch, generator):
            return spend(2) or batch

        def forward(self, x):
            with Launches() as launches:
                split.tilefuse.nt_xent(x, x)
            backends.append(launches.backends)
            return costing(self.head(costing(self.encoder(x), 4, 8)), 16, 32).sum()

    def step():
        spend(1)
        method.backward(method, method.views((torch.ones(2, 2),), None), None)
        spend(64)

    method = Known()
    monkeypatch.setattr(split, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    for reference in (False, True):
        next(steps := split.split_steps(method, "simclr", CPU, 1, reference=reference))
        step()
        with pytest.raises(StopIteration) as end:
            next(steps)
        assert end.value.value == {"data": 1, "views": 2, "encoder": 12, "loss": 48, "update": 64}
    step()  # with the hooks gone
    assert backends == [["native"], [], ["native"]]


def test_kernels_that_overlap_count_once():
    assert union_length([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5


@pytest.mark.parametrize(
    "used", [lambda n: 300 + 2 * n, lambda n: 100 + n * n // 40, lambda n: max(700, 5 * n), lambda n: 90 * n]
)
def test_the_search_ends_between_a_batch_that_fits_and_one_that_does_not(used):
    peaks = largest_batch.search(lambda n: used(n) if used(n) < 1250 else None, budget=1000, limit=4096)
    best = max(n for n in peaks if used(n) <= 1000)
    assert min(n for n in peaks if n > best) <= max(best + 8, 1.05 * best)
    assert max(peaks) <= 4 * best


def test_a_peak_that_is_linear_in_the_batch_takes_few_runs():
    assert list(largest_batch.search(lambda n: 300 + 2 * n, budget=1000, limit=4096)) == [
        8,
        32,
        128,
        344,
        360,
    ]


def test_the_search_stops_at_the_size_of_the_data_or_if_nothing_fits():
    assert list(largest_batch.search(lambda n: n, budget=1000, limit=64)) == [8, 32, 64]
    assert largest_batch.search(lambda n: None, budget=1000, limit=64) == {8: None}


def test_no_search_starts_that_could_exhaust_the_machine():
    assert largest_batch.why_not_searchable(CPU, 2**50)


def peak_of_filling(trial, size, limit):
    def fill(*_, **__):
        held = torch.ones(size, dtype=torch.uint8)
        time.sleep(10 if len(held) > limit else 0)

    largest_batch.train = fill  # in a process of its own
    return largest_batch.measure_peak(trial, limit)


def divide_by_zero(trial):
    return 1 / 0


@pytest.mark.skipif(not resident_peak_works(), reason="peak memory needs Linux and glibc")
def test_a_process_reports_its_peak_or_its_error_and_is_stopped_at_the_limit(photos):
    trial = trial_of("mae", photos)
    # Linux counts resident pages in per-CPU batches, so the peak may be short by a fraction of a MiB.
    assert 63 * MIB <= run_in_process(peak_of_filling, trial, 64 * MIB, 128 * MIB) < 96 * MIB
    with pytest.raises(TrialError, match="its process ended with status 99"):
        run_in_process(peak_of_filling, trial, 64 * MIB, 32 * MIB)
    with pytest.raises(TrialError, match="ZeroDivisionError: division by zero"):
        run_in_process(divide_by_zero, trial)


@pytest.fixture
def bench(photos, tmp_path, monkeypatch, capsys):
    """Runs the command on made-up trials: (status, output, report). `bench.trials` has those timed."""

    def made_up(function, trial, *arguments):
        if function is largest_batch.measure_peak:
            return trial.case.settings.batch_size * (16 if trial.lightly else 4) * MIB
        if function is measure_speed:
            run.trials.append(trial)
            if trial.cache and run.broken_cache:
                raise TrialError("the disk is full")
            parts = {} if trial.lightly else {"fused": dict.fromkeys(split.PARTS, 0.002)}
            return Speed(
                100 - 10 * abs(trial.workers - 1) if trial.lightly else 400 if trial.cache else 250,
                None,
                parts,
            )

    def run(line):
        files = [f"--data={photos}", f"--json={tmp_path / 'out.json'}", f"--markdown={tmp_path / 'out.md'}"]
        status = main(["bench", "train", *line.split(), *files])
        assert "images/s" in capsys.readouterr().out
        texts = [(tmp_path / name).read_text(encoding="utf-8") for name in ("out.md", "out.json")]
        return status, texts[0], json.loads(texts[1])

    run.trials, run.broken_cache = [], False
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(runner, "why_not_searchable", lambda *_: None)
    for module in (runner, largest_batch):
        monkeypatch.setattr(module, "run_in_process", made_up)
    return run


def test_contenders_alternate_beside_lightlys_best_share_of_the_cores(bench):
    status, text, report = bench("prototypes --rounds 2")
    assert [trial.workers for trial in bench.trials[:3]] == [0, 1, 2]
    order = ["lightly" if x.lightly else "cached" if x.cache else "ours" for x in bench.trials[3:]]
    assert (status, order) == (0, ["ours", "cached", "lightly", "lightly", "cached", "ours"])
    assert "| tilefuse | 250 | 250–250 | 2.50× |\n| tilefuse, cached | 400 | 400–400 | 4.00× |" in text
    assert "| lightly (workers 1, threads 1) | 100 |" in text
    assert "| prototypes | tilefuse | 2.0 | 2.0 | 2.0 | 2.0 | 2.0 | 10.0 |" in text
    assert "| tilefuse | 1.0 GiB | 256 | 1.0 GiB | 264 |" in text
    assert "| lightly | 1.0 GiB | 64 | 1.0 GiB | 72 |" in text
    assert tables.markdown(report) == text


def test_targets_are_judged_on_the_uncached_row_against_lightlys_fastest(bench):
    report = bench("simclr --quick")[2] | {"device": "a GPU"}
    (case,) = report["cases"]
    case["target"], records = 2, case["contenders"]
    records["tilefuse"]["gpu_busy"] = 0.85
    assert "| 85% | 2×: met; 90% busy: missed |" in tables.markdown(report)
    records["lightly, compiled"] = records["lightly"] | {"images_per_second": 200}
    assert "| 1.25× | 85% | 2×: missed; " in tables.markdown(report)
    assert "| 2.00× |  |  |" in tables.markdown(report)


def test_without_lightly_it_says_so_and_a_failure_keeps_the_other_rows(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightly", None)
    bench.broken_cache = True
    status, text, _ = bench("mae")
    assert status == 1
    assert "| tilefuse | 250 | 250–250 |  |\n| tilefuse, cached | failed |" in text
    assert "lightly is not installed" in text
    assert "mae: tilefuse, cached failed: the disk is full" in text


def test_a_broken_file_is_named(tmp_path):
    (tmp_path / "broken.JPG").write_text("text")
    with pytest.raises(ValueError, match=r"cannot read .*broken\.JPG"):
        find_photos(tmp_path, 8)


def test_the_gpus_cases_have_valid_settings():
    targets = {
        case.settings.encoder: case.target for case in CASES["cuda"] if case.settings.image_size == 224
    }
    assert targets == {"resnet50": 3, "vit_small_patch16_224": 3, "vit_base_patch16_224": 2}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("lightly", [False, True])
@pytest.mark.parametrize("name", ["simclr", "dino", "mae"])
def test_on_a_gpu(name, lightly, photos):
    trial = dataclasses.replace(
        trial_of(name, photos, lightly=lightly, compile=True), device=torch.device("cuda")
    )
    speed = run_in_process(measure_speed, trial, 0.1, True, True)
    assert 0 < speed.gpu_busy <= 1
    assert lightly or min(speed.splits["fused"].values()) > 0
    eager = dataclasses.replace(trial, compile=False)
    assert run_in_process(largest_batch.measure_peak, eager, 1024 * MIB) > MIB
