from pathlib import Path

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from tests.integrations.models import text_encoder
from tilefuse.nn import NTXentLoss

EXAMPLES = Path(__file__).parents[1] / "examples"
SCRIPT = (EXAMPLES / "swap_the_loss.py").read_text()


def run(script):
    names = {}
    exec(script, names)
    return names


def loss_and_gradients(criterion, views):
    views = [x.detach().requires_grad_() for x in views]
    loss = criterion(*views)
    return loss, *torch.autograd.grad(loss, views)


def test_swapping_the_loss_keeps_a_lightly_scripts_numbers(monkeypatch):
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")  # some releases look for updates on import
    steps = []
    with register_module_forward_hook(
        lambda x, views, _: steps.append(views) if type(x) is NTXentLoss else None
    ):
        ours = run(SCRIPT)
    theirs = run(SCRIPT.replace("from tilefuse.nn import NTXentLoss  # was: ", ""))
    assert type(theirs["criterion"]) is not NTXentLoss
    assert len(steps) == 20
    assert ours["losses"][-1] < 0.9 * ours["losses"][0]

    # Training magnifies rounding: after 20 steps lightly differs from itself on other threads by 0.5%.
    # So the two runs are compared at their start, and the two losses on the inputs of every step.
    assert ours["losses"][:3] == pytest.approx(theirs["losses"][:3], rel=1e-4)
    for views in steps:
        found, expected = (loss_and_gradients(x["criterion"], views) for x in (ours, theirs))
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def logged_losses(script):
    return [entry["loss"] for entry in run(script)["trainer"].state.log_history if "loss" in entry]


def test_the_open_clip_example():
    script = (EXAMPLES / "open_clip_siglip.py").read_text()
    ours, theirs = run(script), run(script.replace("from tilefuse.nn import SigLipLoss  # was: ", ""))
    assert type(ours["criterion"]) is not type(theirs["criterion"])
    assert ours["losses"][-1] < 0.8 * ours["losses"][0]
    assert ours["losses"][:5] == pytest.approx(theirs["losses"][:5], rel=1e-4)


def test_the_transformers_example():
    script = (EXAMPLES / "transformers_patch.py").read_text()
    ours = logged_losses(script)
    assert ours[-1] < 0.8 * ours[0]
    assert ours == pytest.approx(logged_losses(script.replace("patch(model)", "")), rel=1e-3)


def test_the_sentence_transformers_example(tmp_path):
    """With a small local model in place of the hub's."""
    text_encoder(tmp_path).save(str(tmp_path / "model"))
    script = (EXAMPLES / "sentence_transformers_loss.py").read_text()
    script = script.replace("sentence-transformers/all-MiniLM-L6-v2", str(tmp_path / "model"))
    original = script.replace(
        "tilefuse.integrations.sentence_transformers", "sentence_transformers.sentence_transformer.losses"
    )
    ours = logged_losses(script)
    assert len(ours) == 3
    assert ours == pytest.approx(logged_losses(original), rel=1e-5)
