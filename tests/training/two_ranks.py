"""What each rank of test_ranks.py does, in the folder that it is given. One launch serves all its tests."""

import contextlib
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.methods import small
from tests.support.sources import small_resnet
from tests.training import host_reads, sharded
from tests.training.toy import IMAGES, PRESETS, Toy, run, send, stop_in_step
from tilefuse.cli import main
from tilefuse.methods.presets import METHODS
from tilefuse.training import pretrain

os.chdir(sys.argv[1])
rank = int(os.environ["RANK"])
METHODS["toy"] = PRESETS

run("toy")
Toy.events = {3: send()} if rank == 1 else {}
with contextlib.suppress(KeyboardInterrupt):
    run("toy-resumed")
Toy.events = {}
run("toy-resumed", resume=True, quiet=False)

Toy.events = {2: lambda toy: setattr(toy, "loss_factor", torch.nan)} if rank == 1 else {}
with pytest.raises(FloatingPointError, match="the loss is nan at step 2"):
    run("diverged")
Toy.events = {}
with pytest.raises(ValueError, match="holds a finished run"):
    run("toy")
with pytest.raises(ValueError, match="the ranks have different data"):
    run("unlike", IMAGES[rank:])

sharded.train()
host_reads.check()

# Starting weights, a teacher's features split between the ranks, and the kNN score of a sharded encoder.
torch.manual_seed(0)
labelled = torch.utils.data.TensorDataset(IMAGES, torch.arange(len(IMAGES)) % 2)
settings = {"batch_size": 8, "image_size": 16, "freeze_encoder": 0.3} | small.offline("distill")
options = {"init": small_resnet(), "steps": 3, "settings": settings, "device": "cpu", "precision": "fp32"}
for name in ("ddp", "fsdp"):
    pretrain("distill", labelled, f"distill-{name}", fsdp=name == "fsdp", quiet=True, **options)

shares = []
Toy.after_step = lambda toy: shares.append(toy.progress)
run("timed" if rank == 0 else "unseen", minutes=0.01)
Path(f"progress{rank}.txt").write_text(repr(shares))

# A real method, with a queue and BatchNorm.
settings = {"batch_size": 8, "image_size": 16, "queue_size": 32, "batch_norm_groups": 2}
options = {"steps": 3, "settings": settings, "device": "cpu", "precision": "fp32", "quiet": True}
np.savez(f"images{rank}.npz", images=IMAGES.permute(0, 2, 3, 1).numpy())
pretrain("moco", f"images{rank}.npz", "moco", **options)
with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
    stop_in_step(patch, 1)
    pretrain("moco", f"images{rank}.npz", "moco-resumed", **options)
sys.exit(main(f"train moco --data images{rank}.npz --out moco-resumed --device cpu --resume".split()))
