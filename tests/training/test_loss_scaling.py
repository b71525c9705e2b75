"""fp16's loss scaler, which a GPU brings and these tests put in by hand."""

import math

import pytest
import torch
from safetensors.torch import load_file

from tests.training.toy import log_of, outcome, run, send
from tilefuse.training.distributed import DistributedContext
from tilefuse.training.step import TrainStep


@pytest.fixture
def scale_from(monkeypatch):
    def patch(scale):
        def prepare(self, method, recipe, precision, fsdp):
            return TrainStep(method, recipe, scaler=torch.amp.GradScaler("cpu", scale))

        monkeypatch.setattr(DistributedContext, "prepare", prepare)

    return patch


def overflow_once(toy):
    hook = toy.head[2].bias.register_hook(lambda x: (hook.remove(), x * math.inf)[1])


def test_the_scale_changes_neither_the_clipping_nor_the_weights(tmp_path, out, scale_from):
    run(tmp_path / "plain", settings={"max_gradient_norm": 0.1})
    scale_from(1024.0)
    run(out, settings={"max_gradient_norm": 0.1})
    assert outcome(out) == outcome(tmp_path / "plain")


def test_a_step_that_overflows_is_skipped_and_the_scale_is_resumed(out, events, scale_from):
    scale_from(1024.0)
    scales = []
    events.update({2: overflow_once, 3: send()})
    with pytest.raises(KeyboardInterrupt):
        run(out)
    events[4] = lambda toy: toy.head[2].bias.register_hook(lambda x: scales.append(x.clone()))
    scale_from(1e-30)
    run(out, resume=True)
    assert [entry["step"] for entry in log_of(out) if entry["gradient_norm"] is None] == [2]
    assert load_file(out / "checkpoint.safetensors")["optimizer/head.2.bias/step"] == 5
    assert scales[0].abs().max() > 1


def test_gradients_that_no_scale_can_mend_stop_the_run(out, events, scale_from):
    scale_from(1e-3)
    events[1] = lambda toy: toy.head[2].bias.register_hook(lambda x: x * math.nan)
    with pytest.raises(FloatingPointError, match="norm is nan at step 4"):
        run(out)
