"""SST-5 with BERT fine-tuned under a ChainzRule head, and under a linear head.

python -m benchmarks.replication.sst5_bert --data FOLDER
"""

import argparse
import copy
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from benchmarks.replication import figures
from benchmarks.replication.command import create_parser, log, positive, run
from benchmarks.replication.reviews import CLASSES, Reviews, read_sst5
from tilefuse.chainzrule.base import DREG_STRENGTH
from tilefuse.cli.heap import freed_memory_kept
from tilefuse.methods.chainzrule import DREG
from tilefuse.nn import ChainzRule
from tilefuse.training import Recipe
from tilefuse.training.optimizer import create_optimizer

HEADS = {"ChainzRule": DREG_STRENGTH, "linear": 0.0}  # each head's DREG strength
PAPER = {"ChainzRule": "55.79", "linear": "54.9"}
WIDTHS = (128, 128)
HEAD_LR_MULTIPLIER = 10  # the head is randomly initialised, unlike the backbone
_MAX_TOKENS = 128
_BUCKET_BATCHES = 20  # texts are sorted by length within this many batches, to reduce padding


class Classifier(nn.Module):
    """A head on the standardised [CLS] state. The raw state has a large mean, which slows training."""

    def __init__(self, backbone: str, head: str) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(backbone)
        self.backbone = AutoModel.from_pretrained(backbone, dtype=torch.float32)
        width = self.backbone.config.hidden_size
        self.standardise = nn.BatchNorm1d(width, affine=False)
        network = ChainzRule(width, WIDTHS, CLASSES) if head == "ChainzRule" else nn.Linear(width, CLASSES)
        self.head = DREG(network, strength=HEADS[head])

    def lengths(self, texts: list[str]) -> np.ndarray:
        return np.array([len(tokens) for tokens in self.tokenizer(texts)["input_ids"]])

    def features(self, texts: list[str]) -> Tensor:
        tokens = self.tokenizer(
            texts, padding=True, truncation=True, max_length=_MAX_TOKENS, return_tensors="pt"
        )
        states = self.backbone(**tokens.to(self.backbone.device)).last_hidden_state
        return F.dropout(self.standardise(states[:, 0]), 0.1, self.training)

    def loss(self, batch: Reviews) -> Tensor:
        return self.head(self.features(batch.texts), torch.from_numpy(batch.labels).to(self.backbone.device))

    @torch.no_grad()
    def accuracy(self, split: Reviews) -> float:
        self.eval()
        texts, labels = split.subset(self.lengths(split.texts).argsort())
        logits = [self.head.network(self.features(texts[at : at + 32])) for at in range(0, len(texts), 32)]
        return figures.accuracy_percent(torch.cat(logits).argmax(1).numpy(force=True), labels)


def batches(lengths: np.ndarray, size: int, seed: int) -> Iterator[np.ndarray]:
    """Yields full batches of row indices with similar text lengths, endlessly."""
    generator = np.random.default_rng(seed)
    while True:
        rows = generator.permutation(len(lengths))[len(lengths) % size :]
        buckets = np.split(rows, range(_BUCKET_BATCHES * size, len(rows), _BUCKET_BATCHES * size))
        order = np.concatenate([bucket[lengths[bucket].argsort(kind="stable")] for bucket in buckets])
        for start in generator.permutation(range(0, len(order), size)):
            yield order[start : start + size]


def fine_tune(
    model: Classifier,
    train: Reviews,
    dev: Reviews,
    steps: int,
    batch_size: int,
    learning_rate: float,
    seed: int,
) -> list[float]:
    """Restores the best epoch on `dev`, and returns each epoch's accuracy. A single epoch is not scored."""
    optimizers = {}
    for module, factor in ((model.backbone, 1), (model.head, HEAD_LR_MULTIPLIER)):
        recipe = Recipe(steps, factor * learning_rate, weight_decay=0.01, warmup=0.1)
        optimizers[recipe] = create_optimizer(module, recipe)
    steps_per_epoch = len(train.texts) // batch_size
    scores, best = [], None
    torch.manual_seed(seed)  # so that both heads get the same dropout
    stream = batches(model.lengths(train.texts), batch_size, seed)
    for step, rows in enumerate(itertools.islice(stream, steps), 1):
        loss = model.train().loss(train.subset(rows))
        if not loss.isfinite():
            raise FloatingPointError(f"the loss is {loss.item()} at step {step}; lower --learning-rate")
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for recipe, optimizer in optimizers.items():
            for group in optimizer.param_groups:
                group["lr"] = recipe.learning_rate_at(step - 1)
            optimizer.step()
            optimizer.zero_grad()
        if step % 10 == 0:
            log(f"step {step} of {steps}: loss {loss.item():.3f}")
        if steps > steps_per_epoch and (step % steps_per_epoch == 0 or step == steps):
            scores.append(model.accuracy(dev))
            if scores[-1] > max(scores[:-1], default=-1):
                best = copy.deepcopy(model.state_dict())
    if best is not None:
        model.load_state_dict(best)
    return scores


def measure(arguments: argparse.Namespace) -> dict:
    train, dev, test = read_sst5(arguments.data).values()
    test = test.subset(np.random.default_rng(0).permutation(len(test.texts))[: arguments.test_rows])
    if not 2 <= arguments.batch_size <= len(train.texts):
        raise ValueError(f"--batch-size must be from 2 to {len(train.texts)}, the number of training texts")
    steps = arguments.steps or arguments.epochs * (len(train.texts) // arguments.batch_size)
    models = {}
    for head in HEADS:
        by_epoch, scores = [], []
        for seed in range(arguments.seeds):
            torch.manual_seed(seed)
            model = Classifier(arguments.backbone, head).to(arguments.device)
            with freed_memory_kept():
                by_epoch.append(
                    fine_tune(model, train, dev, steps, arguments.batch_size, arguments.learning_rate, seed)
                )
                scores.append(model.accuracy(test))
            log(f"{head} head, seed {seed}: {scores[-1]:.2f}")
        models[head] = {"accuracy": figures.summary(scores), "dev_by_epoch": by_epoch}
    return {
        "backbone": arguments.backbone,
        "short_run": arguments.steps is not None or arguments.test_rows is not None,
        "steps": steps,
        "batch_size": arguments.batch_size,
        "learning_rate": arguments.learning_rate,
        "rows": {"train": len(train.texts), "test": len(test.texts)},
        "commonest_class": figures.accuracy_percent(np.bincount(train.labels).argmax(), test.labels),
        "models": models,
        "gain": figures.paired_difference(*(models[head]["accuracy"] for head in HEADS)),
    }


def markdown(results: dict) -> str:
    ours = f"ours, {'a short run of ' * results['short_run']}{results['steps']} steps"
    rows = [(head, PAPER[head], figures.cell(x["accuracy"])) for head, x in results["models"].items()]
    rows.append(("ChainzRule's gain", "+0.89", figures.interval_cell(results["gain"])))
    return figures.table(("head", "paper", ours), rows)


def main(command_line: Sequence[str] | None = None) -> None:
    parser = create_parser(
        "sst5_bert", __doc__, data="a folder with train.tsv, dev.tsv and test.tsv", seeds=4
    )
    parser.add_argument("--backbone", default="google-bert/bert-base-uncased", help="a hub name or a folder")
    parser.add_argument("--epochs", type=positive(int), default=4)
    parser.add_argument("--batch-size", type=positive(int), default=32)
    parser.add_argument("--learning-rate", type=positive(float), default=2e-5, help="for the backbone")
    parser.add_argument("--steps", type=positive(int), help="for a short run: overrides --epochs")
    parser.add_argument("--test-rows", type=positive(int), help="for a short run: score a random sample")
    run(parser, command_line, measure, markdown)


if __name__ == "__main__":
    main()
