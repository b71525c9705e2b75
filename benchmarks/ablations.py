"""MoCo's steps from v1 to v2, and MAE's mask tokens in the encoder, on the `tiny` presets.

python -m benchmarks.ablations --data PATH > benchmarks/results/ablations.md
"""

import argparse
import concurrent.futures
import tempfile

import torch

from benchmarks.tables import table
from tilefuse.evaluation import evaluate
from tilefuse.training import pretrain

V1 = {"head": "linear", "temperature": 0.07, "augmentation": "v1", "lr_schedule": "step"}
MLP = V1 | {"head": "mlp", "temperature": 0.2}
# name: the method, its steps, its settings, and the paper's linear probe on ImageNet
RUNS = {
    "MoCo v1": ("moco", 700, V1, 60.6),
    "+ MLP head": ("moco", 700, MLP, 66.2),
    "+ v2's views": ("moco", 700, MLP | {"augmentation": "v2"}, 67.3),
    "+ cosine schedule (v2)": ("moco", 700, {}, 67.5),
    "MAE": ("mae", 1500, {}, 73.5),
    "+ mask tokens in the encoder": ("mae", 1500, {"encoder_mask_tokens": True}, 59.6),
}


def measure(name: str, data: str) -> list[str]:
    torch.set_num_threads(1)
    method, steps, settings, published = RUNS[name]
    with tempfile.TemporaryDirectory() as folder:
        run = pretrain(method, data, folder, steps=steps, settings=settings, knn_every=0, quiet=True)
        scores = [evaluate(run, data, protocol, untrained=False)["top1"] for protocol in ("knn", "linear")]
    return [name, str(steps), *(f"{x:.1f}" for x in (*scores, published))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="labelled images, as for tilefuse eval")
    with concurrent.futures.ProcessPoolExecutor() as pool:
        rows = list(pool.map(measure, RUNS, [parser.parse_args().data] * len(RUNS)))
    print(table(["run", "steps", "kNN", "linear", "the paper's linear"], rows))
