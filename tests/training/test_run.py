import json
import math
import types

import pytest
import timm
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from safetensors.torch import load_file

from tests.training.toy import IMAGES, Toy, contents, log_of, outcome, run, send
from tilefuse.encoders import load_encoder
from tilefuse.training import pretrain


def test_a_run_leaves_its_record_log_encoder_and_pictures(out):
    summary = run(out, epochs=4)
    record, log = json.loads((out / "run.json").read_text()), log_of(out)
    assert [record[key] for key in ("format", "method", "seed", "length")] == [1, "toy", 0, {"epochs": 4}]
    assert (summary.steps, summary.loss, log[-1]["epoch"]) == (12, log[-1]["loss"], 4)
    assert summary.images_per_second == pytest.approx(12 * 8 / summary.seconds)
    assert {x["step"]: x["progress"] for x in log if "images_per_second" in x} == {10: 9 / 12, 12: 11 / 12}
    assert [log[step]["weight_decay"] for step in (0, 6)] == pytest.approx([0.1, 0.2])
    assert [x.read_bytes()[1:4] for x in summary.pictures] == [b"PNG"]

    trained = load_file(out / "checkpoint.safetensors")
    for name, weight in (
        timm.create_model(f"local-dir:{summary.encoder}", pretrained=True).state_dict().items()
    ):
        assert torch.equal(weight, trained[f"method/encoder.{name}"])
    assert {x.stat().st_mode for x in out.rglob("*.safetensors")} == {(out / "log.jsonl").stat().st_mode}


def test_each_step_and_each_seed_has_its_own_random_numbers(tmp_path, monkeypatch):
    drawn, views = [], Toy.views

    def drawing(self, batch, generator):
        drawn.extend([torch.rand(1, generator=generator).item(), torch.rand(1).item()])
        return views(self, batch, generator)

    monkeypatch.setattr(Toy, "views", drawing)
    for seed in (0, 1):
        run(tmp_path / str(seed), seed=seed, steps=3)
    assert len(set(drawn)) == 12


def test_any_dataset_trains_and_resumes(tmp_path, out, events):
    dataset = torch.utils.data.TensorDataset(IMAGES, torch.arange(24) % 2)
    run(tmp_path / "uninterrupted", dataset)
    events[2] = send()
    with pytest.raises(KeyboardInterrupt):
        run(out, dataset)
    run(out, dataset, resume=True)
    assert outcome(out) == outcome(tmp_path / "uninterrupted")


def test_with_minutes_the_schedules_follow_the_clock_over_a_stop(out, events, monkeypatch):
    now = [100.0]
    monkeypatch.setattr("tilefuse.training.run.time", types.SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(Toy, "after_step", lambda self: (self.steps.add_(1), now.append(now.pop() + 7.5)))
    events[3] = send()
    with pytest.raises(KeyboardInterrupt):
        run(out, minutes=1)
    now[0] += 1000
    summary = run(out, resume=True)
    assert (summary.steps, summary.seconds) == (8, 60)
    falling = [(1 + math.cos(math.pi * sixth / 6)) / 2 for sixth in range(6)]
    assert [x["learning_rate"] / 0.05 for x in log_of(out)] == pytest.approx([0, 0.5, *falling], abs=1e-4)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda toy: setattr(toy, "loss_factor", math.inf), "the loss is inf at step 4"),
        (lambda toy: toy.head[2].bias.register_hook(lambda x: x * math.nan), "norm is nan at step 4"),
        (lambda toy: toy.head[0].running_var.fill_(math.inf), "running_var is not finite after step 4"),
    ],
)
def test_what_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint(
    tmp_path, out, events, spoil, message
):
    run(tmp_path / "uninterrupted")
    events[4] = spoil
    with pytest.raises(FloatingPointError, match=f"{message}; .* holds step 3"):
        run(out, checkpoint_seconds=0)
    assert "result" not in (out / "run.json").read_text()
    assert all(x.isfinite().all() for x in load_encoder(out).parameters())
    events.clear()
    run(out, resume=True)
    assert outcome(out) == outcome(tmp_path / "uninterrupted")


def test_runs_of_two_precisions_leave_a_callers_accelerate_state_alone(tmp_path, events, monkeypatch):
    dtypes = []
    events[2] = lambda toy: dtypes.append(toy.output_dtype)
    for kind in (PartialState, AcceleratorState, GradientState):
        monkeypatch.setattr(kind, "_shared_state", {})
    Accelerator(mixed_precision="bf16", cpu=True)
    for precision in ("bf16", "fp32"):
        run(tmp_path / precision, precision=precision, steps=2)
    assert dtypes == [torch.bfloat16, torch.float32]
    assert AcceleratorState().mixed_precision == "bf16"


def test_a_warning_is_said_when_it_begins(out, monkeypatch, capsys):
    warnings = iter([None, "[red]collapse", "[red]collapse", "another collapse"])
    monkeypatch.setattr(Toy, "warning", lambda _: next(warnings))
    run(out, steps=40, quiet=False)
    said = [line for line in capsys.readouterr().out.splitlines() if "collapse" in line]
    assert said == ["Warning at step 20: [red]collapse", "Warning at step 40: another collapse"]


def test_a_run_is_not_replaced_unasked(out, events):
    events[2] = send()
    with pytest.raises(KeyboardInterrupt):
        run(out)
    for message in ("an unfinished run: --resume", "a finished run"):
        before = contents(out)
        with pytest.raises(ValueError, match=message):
            run(out)
        assert contents(out) == before
        run(out, resume=True)


def test_overwriting_deletes_the_runs_files_and_no_others(out, monkeypatch):
    run(out)
    own = [out / name for name in ("notes.txt", "pictures/mine.png", "encoder/README", "tensorboard/x")]
    for path in own:
        path.write_text("mine")
    monkeypatch.setattr(Toy, "pictures", lambda *_: {})
    run(out, steps=2, overwrite=True)
    assert [path.read_text() for path in own] == ["mine"] * 4
    assert (len(log_of(out)), len(list(out.glob("tensorboard/events*")))) == (2, 1)
    assert not (out / "pictures/blank.png").exists()


def test_a_first_step_that_fails_clears_nothing(out, events):
    run(out, steps=1)
    before = contents(out)
    events[1] = lambda _: int("a setting that cannot work")
    with pytest.raises(ValueError, match="cannot work"):
        run(out, overwrite=True)
    assert contents(out) == before


def test_a_batch_beyond_the_devices_memory_is_refused(out, events):
    def exhaust(_):
        raise torch.OutOfMemoryError

    events[1] = exhaust
    with pytest.raises(ValueError, match=r"batches of 8 do not fit .* lower --batch-size"):
        run(out)
    assert not out.exists()


def test_one_image_is_too_few_to_contrast(out):
    with pytest.raises(ValueError, match=r"too few images .*\(1\): batch_size must be at least 2"):
        pretrain("simclr", IMAGES[:1], out, steps=1, device="cpu")
    assert not out.exists()


@pytest.mark.parametrize("option", [{}, {"resume": True}, {"overwrite": True}])
@pytest.mark.parametrize("name", ["log.jsonl", "run.json"])
def test_a_foreign_folder_is_refused(tmp_path, name, option):
    (tmp_path / name).write_text('{"format": 1}')
    with pytest.raises(ValueError, match=r"not a run's folder|not tilefuse's"):
        run(tmp_path, **option)
    assert contents(tmp_path) == {tmp_path / name: b'{"format": 1}'}


def test_a_new_disk_counts_as_empty(tmp_path):
    (tmp_path / "lost+found").mkdir()
    assert run(tmp_path, steps=1).encoder.exists()


def test_a_run_that_another_overtakes_on_its_way_to_the_folder_is_refused(out, events):
    events[1] = lambda _: (events.clear(), run(out, steps=1))
    with pytest.raises(ValueError, match="another process has just trained"):
        run(out)
    assert len(log_of(out)) == 1
