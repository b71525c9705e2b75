"""A study's results: as tables, as text, and as a folder of files."""

import json
import math
import os
import textwrap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from tilefuse.chainzrule.study.models import MODELS
from tilefuse.chainzrule.study.significance import ALPHA, paired_tests, seeds_for_wilcoxon
from tilefuse.utils.extras import train_extra
from tilefuse.utils.files import staged

FILES = ("study.txt", "study.json", "summary.csv", "runs.csv", "accuracy.png", "margins.png", "cost.png")
METRICS = {"classification": "accuracy", "regression": "r2"}
_TITLES = {"accuracy": "accuracy", "r2": "R²"}
_TEST_COLUMNS = [
    "margin",
    "wins",
    "ties",
    "losses",
    "p_t",
    "p_wilcoxon",
    "p_t_bonferroni",
    "p_wilcoxon_bonferroni",
]


@dataclass(frozen=True, repr=False, eq=False)
class Study:
    """The results of `study`. Printing it shows a table for each training fraction.

    Attributes:
        runs: One row per `model`, `fraction` and `seed`, with `accuracy` and `validation_accuracy` in
            percent, `tail_ratio`, `seconds`, `rows`, `test_rows` and the selected `settings`. The model in
            the first row is tested against the others. For regression, here and in `summary`, `r2` (R², in
            percent too) takes the place of `accuracy`.
        trials: The number of hyperparameter settings that each model tried per seed and fraction.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from tilefuse.chainzrule.study import study
        >>> X, y = load_iris(return_X_y=True)
        >>> result = study(X, y, models=["svm", "logistic-regression"], seeds=2, fractions=[1], trials=1)
        >>> result.summary[["model", "rows"]]
                         model  rows
        0                  svm   120
        1  logistic-regression   120
        >>> sorted(result.to_dict())
        ['comparisons', 'notes', 'runs', 'summary', 'trials']
    """

    runs: pd.DataFrame
    trials: int

    @cached_property
    def summary(self) -> pd.DataFrame:
        """One row per fraction and model, aggregated over the seeds.

        It has the mean `accuracy`, `tail_ratio` and `seconds`, with `accuracy_sd` and `tail_ratio_sd`.
        `margin` is the first model's accuracy minus this model's, and `wins`, `ties` and `losses` count
        seeds from the first model's side. `p_t` and `p_wilcoxon` are one-sided paired p-values, and
        `p_t_bonferroni` and `p_wilcoxon_bonferroni` are corrected for the number of comparisons.
        """
        rows = []
        for fraction, runs in self.runs.groupby("fraction"):
            accuracies = runs.pivot(index="seed", columns="model", values=self._metric)
            for model, model_runs in runs.groupby("model", sort=False):
                row = {"fraction": fraction, "rows": model_runs["rows"].iloc[0], "model": model}
                for metric in (self._metric, "tail_ratio"):
                    row |= {metric: model_runs[metric].mean(), f"{metric}_sd": model_runs[metric].std()}
                row["seconds"] = model_runs["seconds"].mean()
                if model != self._reference_model:
                    margins = (accuracies[self._reference_model] - accuracies[model]).to_numpy()
                    row |= paired_tests(margins, self._comparisons)
                rows.append(row)
        table = pd.DataFrame(rows)
        table = table.reindex(columns=list(dict.fromkeys([*table.columns, *_TEST_COLUMNS])))
        return table.astype(dict.fromkeys(("wins", "ties", "losses"), "Int64"))

    @property
    def notes(self) -> list[str]:
        """Sentences that explain the significance tests and their caveats."""
        seeds, comparisons = self.runs["seed"].nunique(), self._comparisons
        title = MODELS[self._reference_model].title
        if not comparisons:
            return ["There is one model, so nothing is tested."]
        if seeds == 1:
            return ["There is one seed, so nothing is tested."]
        tests = self.summary.dropna(subset="margin")
        by_t, by_wilcoxon = ((tests[f"p_{name}_bonferroni"] < ALPHA).sum() for name in ("t", "wilcoxon"))
        notes = [
            f"A margin is {title}'s {_TITLES[self._metric]} less the model's. Each p is one-sided, paired by "
            f"seed, and multiplied by the {comparisons} comparisons (Bonferroni).",
            f"{title} is better at p < {ALPHA} in {by_t} by the t test, and in {by_wilcoxon} by Wilcoxon's.",
            "The seeds' splits share rows, so the tests overstate the evidence for new data.",
        ]
        if seeds < (needed := seeds_for_wilcoxon(comparisons)):
            notes.append(
                f"With {seeds} seeds, Wilcoxon's test cannot reach {ALPHA}: that takes {needed} seeds."
            )
        if tests["ties"].any():
            notes.append("Wilcoxon's test leaves out the seeds that tie. Where all tie, both tests give 1.")
        if tests["p_t"].isna().any():
            notes.append("Where every seed has the same margin, there is no t test.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        """Returns the results as JSON-serialisable data. Values that were not measured are None."""
        tables = {name: _records(getattr(self, name)) for name in ("summary", "runs")}
        return {"trials": self.trials, "comparisons": self._comparisons, "notes": self.notes, **tables}

    def save(self, folder: str | Path) -> None:
        """Writes the tables and plots to `folder`, which is created if needed.

        The files are `study.txt`, `study.json`, `summary.csv`, `runs.csv`, `accuracy.png`, `cost.png` and,
        if there are several models, `margins.png`.

        Raises:
            FileExistsError: If the folder already holds one of them.
        """
        with train_extra():
            from tilefuse.pictures.study import accuracy_figure, cost_figure, margins_figure

        prepare_folder(folder := Path(folder))
        titles = {name: MODELS[name].title for name in self.runs["model"].unique()}
        figures = {"accuracy": accuracy_figure, "cost": cost_figure}
        if self._comparisons:
            figures["margins"] = margins_figure
        with staged(folder) as stage:
            (stage / "study.txt").write_text(f"{self}\n", encoding="utf-8")
            (stage / "study.json").write_text(json.dumps(self.to_dict(), indent=1) + "\n")
            self.summary.to_csv(stage / "summary.csv", index=False)
            runs = self.runs.assign(settings=self.runs["settings"].map(json.dumps))
            runs.to_csv(stage / "runs.csv", index=False)
            scored = self.runs.rename(columns={self._metric: "score"})
            for name, draw in figures.items():
                draw(scored, titles, _TITLES[self._metric]).savefig(stage / f"{name}.png", dpi=150)

    def __repr__(self) -> str:
        blocks = [
            f"Test {_TITLES[self._metric]} in percent on {self.runs['test_rows'].iloc[0]:,} rows: "
            "mean ± deviation over "
            f"{self.runs['seed'].nunique()} seeds, with {self.trials} trial{'s' * (self.trials > 1)} "
            "for each model."
        ]
        scored = self.summary.rename(columns={self._metric: "score", f"{self._metric}_sd": "score_sd"})
        for fraction, rows in scored.groupby("fraction"):
            lines = [["model", _TITLES[self._metric], *_HEADER], *map(_format_row, rows.itertuples())]
            widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
            table = ["  ".join([x[0].ljust(widths[0]), *map(str.rjust, x[1:], widths[1:])]) for x in lines]
            title = f"{100 * fraction:g}% of the training data: {rows['rows'].iloc[0]:,} rows"
            blocks.append("\n".join([title, *table]))
        return "\n\n".join([*blocks, "\n".join(textwrap.fill(note, 100) for note in self.notes)])

    @property
    def _metric(self) -> str:
        return "r2" if "r2" in self.runs else "accuracy"

    @property
    def _reference_model(self) -> str:
        return self.runs["model"].iloc[0]

    @property
    def _comparisons(self) -> int:
        return (self.runs["model"].nunique() - 1) * self.runs["fraction"].nunique()


def prepare_folder(folder: Path) -> None:
    if existing := [name for name in FILES if os.path.lexists(folder / name)]:
        raise FileExistsError(f"{folder} already holds {existing[0]}; choose another folder for this study")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"cannot write to {folder}")


_HEADER = ["tau", "s/fit", "margin", "won-tied-lost", "p t", "p Wilcoxon"]


def _format_row(row: Any) -> list[str]:
    def formatted(value: float, spec: str) -> str:
        return "-" if math.isnan(value) else format(value, spec)

    return [
        MODELS[row.model].title,
        f"{row.score:.1f}" + ("" if math.isnan(row.score_sd) else f" ± {row.score_sd:4.1f}"),
        formatted(row.tail_ratio, ".2f"),
        formatted(row.seconds, ".2f"),
        formatted(row.margin, "+.2f"),
        "-" if math.isnan(row.margin) else f"{row.wins}-{row.ties}-{row.losses}",
        formatted(row.p_t_bonferroni, ".2g"),
        formatted(row.p_wilcoxon_bonferroni, ".2g"),
    ]


def _records(table: pd.DataFrame) -> list[dict[str, Any]]:
    return table.astype(object).where(table.notna(), None).to_dict("records")
