import contextlib
import json
import math
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import training_step
from benchmarks.steps.lightly_recipes import transform_like
from tests.support.calls import Launches
from tilefuse.methods.presets import settings_for

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux"),
    pytest.mark.usefixtures("unforced"),
]
RATES = {"lightly": 10, "lightly_views": 12, "reference_ops": 30, "tilefuse": 33}


@pytest.mark.parametrize("name", ["simclr", "moco", "dino", "mae"])
def test_each_variant_trains_on_its_own_kernels_and_the_speed_up_is_broken_down(name, tmp_path, monkeypatch):
    kernels = {}

    def one_step_in_process(make_steps, threads, seconds, burst, with_memory):
        variant, *_, workers = make_steps.args
        if with_memory:
            with contextlib.closing(make_steps()) as steps, Launches() as launches:
                assert 0 < next(steps) < math.inf
            kernels[variant] = {operator.name() for operator, _ in launches.seen}
        return RATES[variant] - workers, 3 << 20

    np.savez(
        tmp_path / "data.npz", images=np.random.default_rng(0).integers(256, size=(8, 32, 32, 3), dtype="u1")
    )
    files = {"data": "data.npz", "json": "out.json", "markdown": "out.md"}
    options = [f"--{option}={tmp_path / file}" for option, file in files.items()]
    monkeypatch.setattr(training_step, "run_trial", one_step_in_process)
    monkeypatch.setattr(training_step, "prepare_to_fork", lambda cores: None)
    training_step.main([*options, f"--methods={name}", "--batch-size=8", "--cores=1", "--rounds=1"])

    assert kernels["lightly"] == kernels["lightly_views"] == set()
    assert {"tilefuse::render_views"} == kernels["reference_ops"] < kernels["tilefuse"]
    result = json.loads((tmp_path / "out.json").read_text())["methods"][name]
    assert [trial["images_per_second"] for trial in result["search"]] == [80, 72]
    table = (tmp_path / "out.md").read_text(encoding="utf-8")
    assert "| 8 | 3.30× | 1.20× | 2.50× | 1.10× |" in table
    assert f"| {name} | lightly's recipe | 0 | 1 | 80 | 3 |" in table


def test_lightly_makes_as_many_crops_as_we_do_and_as_large():
    method = settings_for("dino", "tiny", local_crops=3).build()
    large, small = method.views((torch.zeros(1, 3, 32, 32),), torch.Generator())
    theirs = transform_like("dino", method)(Image.new("RGB", (32, 32)))
    assert [x.shape for x in theirs] == [x.shape for x in (*large, *small)]
