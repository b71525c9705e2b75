"""Micro-batches, activation checkpointing, compilation and the data wait."""

import functools
import json
import types
from unittest import mock

import pytest
import torch
from torch import nn

from tests.methods import small
from tests.training.toy import IMAGES, log_of, outcome, run, send
from tilefuse.encoders import create_encoder, creation
from tilefuse.methods import MAE, Method, MoCo, SimCLR
from tilefuse.training import Callback, Trainer, TrainerState
from tilefuse.training.blocks import repeated_blocks
from tilefuse.training.compilation import is_worth_compiling
from tilefuse.training.data import TrainingData

PIXELS = small.batch(count=14)[0]


class Stop(Callback):
    """Ends the run before its export, which takes longer than these tests' steps."""

    def on_train_end(self, trainer):
        raise StopIteration


def trained(method, out, batch_size=7, quiet=True, **options):
    """The losses and the state after three steps of SGD."""
    settings = {"image_size": 16, "batch_size": batch_size, "optimizer": "sgd", "learning_rate": 0.05}
    trainer = Trainer(
        method,
        settings=settings,
        steps=3,
        device="cpu",
        precision="fp32",
        quiet=quiet,
        callbacks=[Stop()],
        **options,
    )
    with pytest.raises(RuntimeError, match="StopIteration"):
        trainer.fit(PIXELS, out)
    return [entry["loss"] for entry in log_of(out)], method.state_dict()


def vit():
    torch.manual_seed(0)
    with mock.patch.dict(creation.SMALL, small.ENCODERS):
        return create_encoder("deep vit", 16)


def mirrored(pixels, generator, sizes, copies):
    """Views that draw no random numbers, so they do not depend on how a batch is split."""
    return torch.cat([pixels, pixels.flip(-1)][:copies]) / 255


class FixedMaskMAE(MAE):
    def _masks(self, images, ratio, generator):
        mask = (torch.arange(16) % 4 > 0).expand(len(images), -1)
        return torch.arange(0, 16, 4).expand(len(images), -1), mask


WITHOUT_BATCH_NORM = {
    "simclr": lambda: SimCLR(vit(), 16, mirrored, head="linear"),
    "moco": lambda: MoCo(vit(), 16, mirrored, projection_width=8, queue_size=12),
    "mae": lambda: FixedMaskMAE(vit(), mirrored, decoder_width=8, decoder_depth=1, decoder_heads=2),
}


@pytest.mark.parametrize("name", WITHOUT_BATCH_NORM)
def test_uneven_micro_batches_give_the_whole_batchs_steps(name, tmp_path, out):
    method, sizes = WITHOUT_BATCH_NORM[name](), []
    method.encoder.blocks[0].register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    expected = trained(WITHOUT_BATCH_NORM[name](), tmp_path / "whole")
    torch.testing.assert_close(trained(method, out, micro_batch=3), expected, rtol=1e-4, atol=1e-5)
    assert max(sizes) == (6 if name == "simclr" else 3)  # SimCLR encodes both views together


@pytest.mark.parametrize("name", sorted(set(small.OPTIONS) - {*WITHOUT_BATCH_NORM, "video-color"}))
def test_the_other_methods_accumulate(name, out):
    method = small.build(name)
    with mock.patch.object(method, "views", wraps=method.views) as views:
        losses, _ = trained(method, out, batch_size=8, micro_batch=4)
    assert [len(call.args[0][0]) for call in views.call_args_list] == [4] * 6
    assert torch.tensor(losses).isfinite().all()


def test_a_resumed_run_keeps_its_micro_batch(tmp_path, out, events):
    run(tmp_path / "uninterrupted", micro_batch=4)
    events[2] = send()
    with pytest.raises(KeyboardInterrupt):
        run(out, micro_batch=4)
    run(out, resume=True)
    assert outcome(out) == outcome(tmp_path / "uninterrupted")
    assert json.loads((out / "run.json").read_text())["hardware"]["micro_batch"] == 4


@pytest.mark.parametrize(
    ("name", "options"), [("simclr", {}), ("mae", {}), ("dinov2", {"encoder": "deep vit", "drop_path": 0.5})]
)
def test_activation_checkpointing_saves_less_and_changes_no_bit(name, options, tmp_path):
    saved, results = {False: 0, True: 0}, {}

    def count(enabled, tensor):
        saved[enabled] += tensor.numel()
        return tensor

    for enabled in saved:
        method = small.build(name, **options)
        with torch.autograd.graph.saved_tensors_hooks(functools.partial(count, enabled), lambda x: x):
            results[enabled] = trained(method, tmp_path / str(enabled), activation_checkpointing=enabled)
    torch.testing.assert_close(results[True], results[False], rtol=0, atol=0)
    assert saved[True] < 0.9 * saved[False]
    assert not any("forward" in vars(block) for block in repeated_blocks(method))


def test_activation_checkpointing_needs_blocks(out):
    with pytest.raises(ValueError, match="needs transformer or convnet blocks; Toy has none"):
        run(out, activation_checkpointing=True)
    assert not out.exists()


def test_like_blocks_share_one_compilation(tmp_path, out, monkeypatch, capsys):
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    build = WITHOUT_BATCH_NORM["simclr"]
    found = trained(build(), out, compile=True, quiet=False)
    torch.testing.assert_close(found, trained(build(), tmp_path / "eager"))
    assert len(graphs) == 1
    assert "Compiled 2 blocks in" in capsys.readouterr().out


def test_a_failed_compilation_says_one_line_and_changes_no_bit(tmp_path, out, monkeypatch, capsys):
    def failing(*_):
        raise NotImplementedError("no compiler\nand a long traceback")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: failing)
    found = trained(small.build("simclr"), out, compile=True, quiet=False)  # the stem's BatchNorm has run
    torch.testing.assert_close(found, trained(small.build("simclr"), tmp_path / "eager"), rtol=0, atol=0)
    said = [line for line in capsys.readouterr().out.splitlines() if "ompil" in line or "traceback" in line]
    assert said == ["Compiling failed, so the run goes on without it: no compiler"]


def test_only_long_runs_on_a_gpu_compile_by_default():
    states = TrainerState(100), TrainerState(None, 60), TrainerState(5000), TrainerState(None, 3600)
    assert [is_worth_compiling(torch.device("cuda"), state) for state in states] == [False, False, True, True]
    assert not is_worth_compiling(torch.device("cpu"), states[2])


def test_blocks_are_found_in_timms_and_torchs_models():
    method = Method()
    with torch.device("meta"):
        method.decoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 3)
        method.encoder = creation.timm.create_model("resnet50")
    assert len(repeated_blocks(method)) == 3 + 16


@pytest.mark.parametrize(("wait", "advised"), [(3.0, 1), (0.25, 0)])
def test_the_data_wait_is_logged_and_a_high_one_gets_advice(wait, advised, out, events, monkeypatch, capsys):
    now, batches = [0.0], TrainingData.batches

    def slow(self, *arguments):
        for batch in batches(self, *arguments):
            now[0] += wait
            yield batch

    for module in ("run", "logger"):
        monkeypatch.setattr(
            f"tilefuse.training.{module}.time", types.SimpleNamespace(monotonic=lambda: now[0])
        )
    monkeypatch.setattr(TrainingData, "batches", slow)
    events.update(dict.fromkeys(range(1, 51), lambda _: now.append(now.pop() + 1)))
    run(out, IMAGES, steps=50, quiet=False, checkpoint_seconds=1000)
    assert [x["data_wait"] for x in log_of(out) if "data_wait" in x] == pytest.approx([wait / (wait + 1)] * 5)
    printed = capsys.readouterr().out
    assert f"data wait {wait / (wait + 1):.0%}" in printed
    assert printed.count("waiting for data. --cache DIR") == advised
