import json

import pytest

from benchmarks import dreg_step

pytestmark = pytest.mark.usefixtures("unforced")
SMALL = ["--widths", "12", "6", "5", "--batch-size=4", "--seconds=0", "--no-compile"]


@pytest.mark.filterwarnings("ignore:.*jit.script")  # torch.func's forward mode uses it
@pytest.mark.parametrize("fastest", ["DREG, `torch.func.jacrev`", "DREG, QR form"])
def test_the_speed_up_is_over_the_fastest_baseline(fastest, tmp_path, monkeypatch, capsys):
    def fake_times(steps, device, seconds):
        return {name: [0.001 * index] * 3 for index, name in enumerate(steps, 1)} | {
            fastest: [0.0014, 0.0015, 0.1],
            "MLP, no penalty": [0.0001] * 3,
        }

    monkeypatch.setattr(dreg_step, "time_steps", fake_times)
    dreg_step.main([*SMALL, f"--json={tmp_path / 'step.json'}"])
    results = json.loads((tmp_path / "step.json").read_text())
    assert (results["fastest_rival"], results["speed_up"]) == (fastest, 1.5)
    table = capsys.readouterr().out
    assert "| MLP, no penalty | 0.10 | 0% | 0.1× |" in table
    assert "**1.5×** as fast as the fastest" in table


def test_a_step_that_drops_the_penaltys_gradient_is_not_timed(tmp_path, monkeypatch):
    def detached(*arguments):
        hidden, norms = dreg_step.full_jacobian(*arguments)
        return hidden, norms.detach()

    monkeypatch.setattr(dreg_step, "BASELINES", {"detached": detached})
    with pytest.raises(ArithmeticError, match="detached: its loss or a gradient differs"):
        dreg_step.main([*SMALL, f"--json={tmp_path / 'step.json'}"])
