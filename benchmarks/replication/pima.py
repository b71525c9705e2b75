"""Pima Indians Diabetes: a study of twelve models, and how much two kinds of data leakage inflate a score.

python -m benchmarks.replication.pima --data pima.csv
"""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier

from benchmarks.replication import figures
from benchmarks.replication.command import create_parser, log, positive, run
from tilefuse.chainzrule import ChainzRuleClassifier
from tilefuse.chainzrule.base import PAPER
from tilefuse.chainzrule.study import MODELS, Study, study
from tilefuse.chainzrule.study.splits import split

COLUMNS = ["pregnancies", "glucose", "pressure", "skin", "insulin", "bmi", "pedigree", "age", "outcome"]
NEVER_ZERO = ["glucose", "pressure", "skin", "insulin", "bmi"]
OURS = "chainzrule", "chainzrule-no-dreg"
SMALL_FRACTION = 0.1


def read_pima(path: Path) -> tuple[pd.DataFrame, np.ndarray]:
    """Reads the CSV, with or without a header. Physiologically impossible zeros become NaN."""
    cells = pd.read_csv(path, header=None, dtype=str)
    if cells.shape[1] != len(COLUMNS):
        raise ValueError(f"{path} must have Pima's {len(COLUMNS)} columns; got {cells.shape[1]}")
    has_header = pd.to_numeric(cells.iloc[0], errors="coerce").isna().all()
    table = cells[int(has_header) :].astype(float).set_axis(COLUMNS, axis=1)
    labels = table.pop("outcome")
    if not labels.isin([0, 1]).all():
        raise ValueError(f"the last column of {path} must be the outcome, 0 or 1")
    table[NEVER_ZERO] = table[NEVER_ZERO].replace(0, np.nan)
    return table, labels.to_numpy(int)


def leakage_scores(table: pd.DataFrame, labels: np.ndarray, seeds: int, device: str) -> dict[str, dict]:
    """Scores untuned models on the study's splits. Only the first entry is free of leakage."""
    by_class = table.fillna(table.groupby(labels).transform("median"))  # leaks each row's label
    scores: dict[str, list[float]] = {}
    for seed in range(seeds):
        training, validation, test = split(labels, seed, 1.0)
        predicted = {}
        for (imputation, rows), (stopping, stop_rows) in itertools.product(
            {"gaps filled without labels": table, "gaps filled by class": by_class}.items(),
            {"epoch picked on validation rows": validation, "epoch picked on test rows": test}.items(),
        ):
            model = ChainzRuleClassifier(**PAPER, device=device, random_state=seed)
            model.fit(
                rows.iloc[training], labels[training], X_val=rows.iloc[stop_rows], y_val=labels[stop_rows]
            )
            predicted[f"ChainzRule, {imputation}, {stopping}"] = model.predict(rows.iloc[test])
        forest = RandomForestClassifier(random_state=seed).fit(by_class.iloc[training], labels[training])
        predicted["Random forest, gaps filled by class"] = forest.predict(by_class.iloc[test])
        for name, predictions in predicted.items():
            scores.setdefault(name, []).append(figures.accuracy_percent(predictions, labels[test]))
    return {name: figures.summary(values) for name, values in scores.items()}


def scores_of(result: Study) -> dict[str, dict]:
    """Scores by fraction and model. Times are omitted, as they depend on the machine."""
    tests = result.summary.set_index(["fraction", "model"])[
        ["p_t", "p_t_bonferroni", "p_wilcoxon_bonferroni"]
    ]
    scores: dict[str, dict] = {}
    for (fraction, name), runs in result.runs.groupby(["fraction", "model"], sort=False):
        entry = {"accuracy": figures.summary(runs["accuracy"]), **tests.loc[fraction, name].dropna().round(5)}
        if runs["tail_ratio"].notna().all():
            entry["tail_ratio"] = figures.summary(runs["tail_ratio"])
        scores.setdefault(f"{fraction:g}", {})[name] = entry
    return scores


def measure(arguments: argparse.Namespace) -> dict:
    table, labels = read_pima(arguments.data)
    result = study(
        table,
        labels,
        models=[name for name, model in MODELS.items() if model.create and name != "chainzrule-ensemble"],
        seeds=arguments.seeds,
        trials=arguments.trials,
        device=arguments.device,
        out=arguments.out,
        progress=lambda done, total: None if done % 60 else log(f"{done} of {total} models"),
    )
    scores = scores_of(result)
    small_data = {name: entry["accuracy"] for name, entry in scores[f"{SMALL_FRACTION:g}"].items()}
    best = max((name for name in small_data if name not in OURS), key=lambda name: small_data[name]["mean"])
    return {
        "seeds": arguments.seeds,
        "trials": arguments.trials,
        "notes": result.notes,
        "margin_at_10_percent": {
            "over": best,
            **figures.paired_difference(small_data[OURS[0]], small_data[best]),
        },
        "leaks": leakage_scores(table, labels, arguments.seeds, arguments.device),
        "scores": scores,
    }


def markdown(results: dict) -> str:
    scores, margin = results["scores"], results["margin_at_10_percent"]
    rows = [
        [
            MODELS[name].title,
            *(figures.cell(models[name]["accuracy"], 1) for models in scores.values()),
            figures.cell(entry["tail_ratio"]) if "tail_ratio" in entry else "",
        ]
        for name, entry in scores["1"].items()
    ]
    leaky = [[name, figures.cell(score, 1)] for name, score in results["leaks"].items()]
    return "\n\n".join(
        [
            figures.table(["model", *(f"{100 * float(x):g}%" for x in scores), "τ at 100%"], rows),
            f"Margin at 10% over {margin['over']}, the best baseline: {figures.interval_cell(margin)}",
            "\n".join(results["notes"]),
            figures.table(["protocol (all but the first leak)", "accuracy"], leaky),
        ]
    )


def main(command_line: Sequence[str] | None = None) -> None:
    parser = create_parser("pima", __doc__, data="the CSV file, with the outcome last", seeds=12)
    parser.add_argument(
        "--trials", type=positive(int), default=3, help="tuning trials per model; by default 3"
    )
    parser.add_argument("--out", type=Path, help="a folder for the study's own tables and plots")
    run(parser, command_line, measure, markdown)


if __name__ == "__main__":
    main()
