"""What `tilefuse tune` chooses and stores, with a fake timer, and how later calls use it."""

import json
import warnings
from dataclasses import dataclass, field

import pytest
import torch

pytest.importorskip("triton", reason="Triton is not installed")

import tilefuse
from benchmarks.counts.recorder import watch
from tilefuse.backends.tuning import file
from tilefuse.bench import tune, workload
from tilefuse.cli import main
from tilefuse.kernels.launch import Launch
from tilefuse.opinfo import clip_loss, nt_xent

META = torch.device("meta")
MIB = 2**20
CASE = nt_xent.case("cuda", 1024)
SLABS, REGISTERS = "slabs_backward._derivative_kernel", "registers_forward._forward_kernel"


@dataclass
class FakeTimer:
    """A candidate takes a second, unless `times` says otherwise. Launches are quickest with these warps."""

    times: dict[str, float] = field(default_factory=dict)
    peak: int = 20 * MIB
    warps: int | None = None
    device: torch.device = META

    def steps(self, steps):
        return {name: self.times.get(name, 2.0 if name == tune.PLAIN else 1.0) for name in steps}

    def launch(self, trial):
        return 0.5 if trial.keywords["num_warps"] == self.warps else 1.0

    def peak_bytes(self, step):
        return self.peak


@pytest.fixture(autouse=True)
def _meta_results_agree(monkeypatch):
    monkeypatch.setattr(workload, "_relative_difference", lambda actual, expected: 0.0)


def tuned(timer, case=CASE):
    """Tunes and saves, then forgets all but the file, as a new process would."""
    with watch():
        outcome = tune.tune_case(case, timer)
    file.save(META)
    file.winners.cache_clear()
    return outcome


def launched(batch=1024, width=128, dtype=torch.bfloat16):
    a = torch.empty(batch, width, dtype=dtype, device=META, requires_grad=True)
    with watch() as recorder:
        tilefuse.nt_xent(a, a).backward()
    return [x.name for x in recorder.recorded]


def is_plain(names):
    return all(name.startswith("aten.") for name in names)


def test_with_no_file_the_cost_model_chooses(tuning_file):
    assert REGISTERS in launched()
    assert SLABS in launched(8192, 1024)
    assert not tuning_file.exists()


def test_the_fastest_design_is_used_for_nearby_sizes():
    assert tuned(FakeTimer({"slabs": 0.5})).choice == "slabs"
    assert all(SLABS in launched(batch) for batch in (600, 1024, 2048))
    assert SLABS in launched(dtype=torch.float16)
    assert REGISTERS in launched(4096)
    assert REGISTERS in launched(width=32)


def test_a_design_past_the_bound_on_flops_runs_only_where_it_was_timed_faster():
    def products():
        a = torch.empty(8192, 128, dtype=torch.bfloat16, device=META, requires_grad=True)
        with watch() as recorder:
            tilefuse.nn.ClipLoss()(a, a, 100.0).backward()
        return sum(x.flops for x in recorder.recorded) / 8192**2 / 128

    assert products() == 8
    tuned(FakeTimer({"registers": 0.5}), clip_loss.case("cuda", 8192, width=128))
    assert products() == 10


def test_a_faster_plain_formula_is_used_only_within_the_budget():
    assert tuned(FakeTimer({tune.PLAIN: 0.5}, peak=100 * MIB)).choice == tune.PLAIN
    assert is_plain(launched())
    assert is_plain(launched(1500))
    assert not is_plain(launched(2048))  # four times the memory
    tilefuse.set_memory_budget(64 * MIB)
    assert not is_plain(launched())


def test_a_faster_plain_formula_past_the_budget_is_noted_and_not_chosen():
    outcome = tuned(FakeTimer({tune.PLAIN: 0.5}, peak=300 * MIB))
    assert outcome.choice != tune.PLAIN
    assert outcome.notes == ["plain formula: faster, but past the memory budget"]
    assert not is_plain(launched())


def test_a_forced_back_end_stays_on_its_kernels():
    tuned(FakeTimer({tune.PLAIN: 0.5}))
    with tilefuse.backend("triton"):
        assert not is_plain(launched())


def test_tuning_again_replaces_the_earlier_winner():
    tuned(FakeTimer({tune.PLAIN: 0.5}))
    tuned(FakeTimer({"slabs": 0.5}))
    assert SLABS in launched()


def test_kept_scores_that_won_are_not_kept_under_a_smaller_budget():
    def peak():
        a = torch.empty(1024, 128, dtype=torch.bfloat16, device=META, requires_grad=True)
        with watch() as recorder:
            tilefuse.nt_xent(a, a).backward()
        return recorder.peak_bytes

    tuned(FakeTimer({"kept_registers": 0.5, "registers": 0.6}))
    kept = peak()
    tilefuse.set_memory_budget(15 * MIB)
    assert peak() <= kept - 15 * MIB


def test_the_fastest_launch_settings_are_used(monkeypatch):
    def warps():
        seen, make = {}, Launch.__new__

        def recording(cls, kernel, grid, arguments, keywords):
            seen[kernel.__name__] = keywords["num_warps"]  # the last plan of a launch is the one that runs
            return make(cls, kernel, grid, arguments, keywords)

        with monkeypatch.context() as patches:
            patches.setattr(Launch, "__new__", recording)
            launched()
        return seen["_forward_kernel"]

    assert warps() == 8
    tuned(FakeTimer({"registers": 0.5}, warps=4))
    assert warps() == 4


def test_a_candidate_with_wrong_results_is_never_chosen(monkeypatch):
    monkeypatch.setattr(workload, "_relative_difference", lambda actual, expected: 1.0)
    outcome = tuned(FakeTimer({"slabs": 0.1, tune.PLAIN: 0.1}, warps=4))
    assert {note.partition(":")[0] for note in outcome.notes} >= {"slabs", "launch settings", tune.PLAIN}
    assert REGISTERS in launched()
    assert list(file.winners(META).entries) == ["plain nt_xent half"]


def edited(**changes):
    return lambda text: json.dumps(json.loads(text) | changes)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[1, 2]", "damaged"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: text.replace('"slabs"', '"slobs"'), "checksum"),
        (edited(winners=3), "checksum"),
        (edited(format=2), "its format is 2"),
        (lambda text: text.replace('"gpu": "meta"', '"gpu": "NVIDIA T4"'), "made for gpu 'NVIDIA T4'"),
        (lambda text: text.replace('"torch": "', '"torch": "0.'), "made for torch"),
    ],
)
def test_a_damaged_or_foreign_file_is_ignored_with_one_warning(tuning_file, corrupt, cause):
    tuned(FakeTimer({"slabs": 0.5}))
    tuning_file.write_text(corrupt(tuning_file.read_text()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert REGISTERS in launched()
        assert REGISTERS in launched(512)
    (message,) = [str(x.message) for x in caught]
    assert cause in message
    assert str(tuning_file) in message


def test_a_file_that_an_editor_saved_again_is_still_used(tuning_file):
    tuned(FakeTimer({"slabs": 0.5}))
    tuning_file.write_text(
        json.dumps(json.loads(tuning_file.read_text()), indent=2), "utf-8-sig", newline="\r\n"
    )
    assert SLABS in launched()


def test_each_gpu_and_set_of_versions_has_a_file_of_its_own(monkeypatch, tmp_path):
    monkeypatch.delenv("TILEFUSE_TUNING_FILE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = file.path_for(META)
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert first.parent == file.path_for(META).parent == tmp_path / "tilefuse"
    assert first != file.path_for(META)


def test_the_command_tunes_the_usual_sizes_into_a_small_file(monkeypatch, capsys, tuning_file):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(tune, "timer_for", lambda gpu: FakeTimer({"slabs": 0.5}, warps=4))
    monkeypatch.setattr("tilefuse.backends._TRITON_DEVICES", ("meta", "cuda"))
    only = ["nt_xent", "poly", "koleo:B=256"]
    with watch():
        assert main(["tune", *only]) == 0
    count = len(tune.usual_cases(only))
    assert f"Saved {count} of {count} cases in {tuning_file}" in capsys.readouterr().out
    assert tuning_file.stat().st_size < 100 * 1024
    file.winners.cache_clear()
    assert all(SLABS in launched(batch, width) for batch in (128, 3000, 32768) for width in (64, 192, 1536))


@pytest.mark.parametrize(
    ("line", "message"),
    [("--device cpu", "only GPU kernels are tuned"), ("--device cuda:99", "CUDA devices")],
)
def test_the_command_needs_a_gpu(capsys, tuning_file, line, message):
    assert main(["tune", *line.split()]) != 0
    assert message in capsys.readouterr().err
    assert not tuning_file.exists()
