"""Yelp Full, or SST-5 in its place, with the ordinal head, against ReLU with DREG and the plain classifier.

python -m benchmarks.replication.yelp_ordinal --data FOLDER
"""

import argparse
from collections.abc import Sequence

import numpy as np
from sklearn.metrics import cohen_kappa_score

from benchmarks.replication import figures, heads
from benchmarks.replication.command import create_parser, run
from benchmarks.replication.reviews import CLASSES, read_sst5, read_yelp
from benchmarks.replication.sentences import add_encoder_options, embedded
from tilefuse.chainzrule import ChainzRuleClassifier, ChainzRuleOrdinalClassifier
from tilefuse.chainzrule.baselines import MLPOrdinalClassifier

FAMILIES = {
    "ChainzRule, ordinal": heads.Family(ChainzRuleOrdinalClassifier, "dreg", heads.STRENGTHS),
    "ReLU with DREG, ordinal": heads.Family(MLPOrdinalClassifier, "dreg", heads.STRENGTHS),
    "ChainzRule, plain classifier": heads.Family(ChainzRuleClassifier, "dreg", heads.STRENGTHS),
}
COLUMNS = {
    "accuracy": ("accuracy", 2),
    "mean_absolute_error": ("mean absolute error", 3),
    "quadratic_kappa": ("quadratic κ", 3),
}


def scores(predicted: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    return {
        "accuracy": figures.accuracy_percent(predicted, labels),
        "mean_absolute_error": np.abs(predicted - labels).mean(),
        # Without `labels`, a class that never occurs would bring its neighbours closer together.
        "quadratic_kappa": cohen_kappa_score(labels, predicted, labels=range(CLASSES), weights="quadratic"),
    }


def measure(arguments: argparse.Namespace) -> dict:
    yelp = (arguments.data / "train.csv").exists()
    if yelp == (arguments.data / "train.tsv").exists():
        raise ValueError(f"{arguments.data} must hold either Yelp Full's train.csv or SST-5's train.tsv")
    splits = (read_yelp if yelp else read_sst5)(arguments.data)
    train, dev, (rows, labels) = (embedded(split, arguments) for split in splits.values())
    models = heads.compare(FAMILIES, train, dev, lambda x: scores(x.predict(rows), labels), arguments)
    return {
        "data": "Yelp Full" if yelp else "SST-5, in place of Yelp Full",
        "encoder": arguments.encoder,
        "rows": {name: len(split.texts) for name, split in splits.items()},
        "models": models,
        "gains": heads.gains(models, "accuracy"),
    }


def markdown(results: dict) -> str:
    return f"{results['data']}:\n\n{heads.markdown(results, COLUMNS)}"


def main(command_line: Sequence[str] | None = None) -> None:
    data = "a folder with Yelp Full's train.csv and test.csv, or SST-5's three .tsv files"
    parser = create_parser("yelp_ordinal", __doc__, data=data, seeds=4)
    add_encoder_options(parser)
    heads.add_options(parser)
    run(parser, command_line, measure, markdown)


if __name__ == "__main__":
    main()
