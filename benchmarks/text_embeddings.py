"""Fine-tunes MiniLM with sentence-transformers' loss and with ours, from one seed, and compares the curves.

A pair is the two halves of a sentence, from a file of `label<TAB>sentence` lines such as SST-5's.

python -m benchmarks.text_embeddings train.tsv > benchmarks/results/text_embeddings.md
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import sentence_transformers as st
from datasets import Dataset
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from benchmarks.tables import table
from tilefuse.integrations import sentence_transformers as fused

MODEL, BATCH = "sentence-transformers/all-MiniLM-L6-v2", 64


def halves(path: Path) -> Dataset:
    sentences = [line.split("\t")[1].split() for line in path.read_text(encoding="utf-8").splitlines()]
    return Dataset.from_list(
        [
            {"anchor": " ".join(x[: len(x) // 2]), "positive": " ".join(x[len(x) // 2 :])}
            for x in sentences
            if len(x) >= 8
        ]
    )


def curve(loss_class: type, pairs: Dataset, steps: int) -> list[float]:
    model = st.SentenceTransformer(MODEL)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        arguments = st.SentenceTransformerTrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = st.SentenceTransformerTrainer(model, arguments, pairs, loss=loss_class(model))
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    pairs = halves(options.sentences)
    theirs, ours = (
        curve(x, pairs, options.steps)
        for x in (MultipleNegativesRankingLoss, fused.MultipleNegativesRankingLoss)
    )
    gap = max(abs(x - y) for x, y in zip(theirs, ours, strict=True))
    print(f"{MODEL} on {len(pairs):,} pairs, in batches of {BATCH}; sentence-transformers {st.__version__}.")
    print(f"The greatest difference over all {len(ours)} steps is {gap:.1e}.\n")
    shown = [0, *range(9, len(ours), 10)]
    print(
        table(
            ["step", "their loss", "ours"],
            [[str(i + 1), f"{theirs[i]:.6f}", f"{ours[i]:.6f}"] for i in shown],
        )
    )
