"""Records a release's interface and files. Never record one twice: what users have stays as it is.

With that release installed: python -m tests.compatibility.record tests/compatibility/release_COMMIT
"""

import contextlib
import itertools
import json
import pickle
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.compatibility import interface, stored
from tests.methods import small
from tests.tracking.clips import Colors, write_squares
from tilefuse.chainzrule import ChainzRuleClassifier, ChainzRuleOrdinalClassifier, ChainzRuleRegressor
from tilefuse.encoders import load_encoder
from tilefuse.tracking import track


def write_json(path, entries):
    """An entry a line."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_runs(folder, scratch):
    losses, features = {}, {}
    for method, own in small.OPTIONS.items():
        options = {"steps": stored.STEPS, "settings": {"image_size": 16, "batch_size": 8} | own}
        finished = stored.run(method, scratch / method, **options)
        log = (scratch / method / "log.jsonl").read_text().splitlines()
        losses[method] = [json.loads(line)["loss"] for line in log]
        if method in stored.EXPORTED:
            shutil.copytree(finished.encoder, folder / "encoders" / method)
            features[method] = stored.features(load_encoder(finished.encoder))

        def interrupt(*_, steps=itertools.count(1)):  # noqa: B008 (a new count for each method)
            if next(steps) == stored.STOPPED_AFTER:
                signal.raise_signal(signal.SIGINT)

        stopped = scratch / f"{method}-stopped"
        with register_optimizer_step_post_hook(interrupt), contextlib.suppress(KeyboardInterrupt):
            stored.run(method, stopped, **options)
        shutil.copytree(stopped, folder / "runs" / method, ignore=shutil.ignore_patterns("tensorboard", ".*"))
        record = folder / "runs" / method / "run.json"
        record.write_text(record.read_text().replace(f"{scratch}/", ""))
    write_json(folder / "losses.json", losses)
    write_json(folder / "features.json", features)


def record_estimators(folder):
    rows, pairs = stored.ROWS, []
    classes = (rows[:, 0] > 0).astype(int) + (rows[:, 1] > 0)
    for kind in (ChainzRuleClassifier, ChainzRuleOrdinalClassifier, ChainzRuleRegressor):
        estimator = kind(hidden_layer_sizes=(4,), max_epochs=3, random_state=0).fit(rows, classes)
        pairs.append((estimator, getattr(estimator, "predict_proba", estimator.predict)(rows)))
    (folder / "estimators.pickle").write_bytes(pickle.dumps(pairs))


def record_tracking(folder, scratch):
    write_squares(scratch, 3)
    track(Colors(), scratch / "frames", folder / "tracked", mask=scratch / "truth/f8.png")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    objects = interface.public_objects()
    write_json(folder / "names.json", {name: interface.parameters(x) for name, x in objects.items()})
    write_json(folder / "commands.json", interface.commands())
    with tempfile.TemporaryDirectory() as scratch:
        record_runs(folder, Path(scratch))
        record_estimators(folder)
        record_tracking(folder, Path(scratch))
