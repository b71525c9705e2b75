"""SST-5 on a frozen sentence encoder: ChainzRule against no DREG, MLPs and logistic regression.

python -m benchmarks.replication.sst5_frozen --data FOLDER
"""

import argparse
from collections.abc import Sequence
from typing import Any

from benchmarks.replication import figures, heads
from benchmarks.replication.command import create_parser, run
from benchmarks.replication.reviews import read_sst5
from benchmarks.replication.sentences import add_encoder_options, embedded


def measure(arguments: argparse.Namespace) -> dict:
    splits = read_sst5(arguments.data)
    train, dev, (rows, labels) = (embedded(split, arguments) for split in splits.values())

    def score(model: Any) -> dict[str, float]:
        return {"accuracy": figures.accuracy_percent(model.predict(rows), labels)}

    models = heads.compare(heads.CLASSIFIERS, train, dev, score, arguments)
    return {
        "encoder": arguments.encoder,
        "rows": {name: len(split.texts) for name, split in splits.items()},
        "models": models,
        "gains": heads.gains(models, "accuracy"),
    }


def markdown(results: dict) -> str:
    return heads.markdown(results, {"accuracy": ("accuracy", 2)})


def main(command_line: Sequence[str] | None = None) -> None:
    parser = create_parser(
        "sst5_frozen", __doc__, data="a folder with train.tsv, dev.tsv and test.tsv", seeds=4
    )
    add_encoder_options(parser)
    heads.add_options(parser)
    run(parser, command_line, measure, markdown)


if __name__ == "__main__":
    main()
