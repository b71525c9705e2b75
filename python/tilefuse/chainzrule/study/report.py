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
from tilefuse.chainzrule.study.significance import LEVEL, paired_tests, seeds_for_wilcoxon
from tilefuse.utils.extras import train_extra
from tilefuse.utils.files import staged

FILES = ("study.txt", "study.json", "summary.csv", "runs.csv", "accuracy.png", "margins.png", "cost.png")
_TESTS = ["margin", "wins", "ties", "losses", "p_t", "p_wilcoxon", "p_t_bonferroni", "p_wilcoxon_bonferroni"]


@dataclass(frozen=True, repr=False, eq=False)
class Study:
    """`runs` has a row for each model, fraction and seed. Its first model is tested against the others."""

    runs: pd.DataFrame
    trials: int

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each fraction and model: means over the seeds, and the first model's margin over it."""
        rows = []
        for fraction, runs in self.runs.groupby("fraction"):
            accuracies = runs.pivot(index="seed", columns="model", values="accuracy")
            for model, own in runs.groupby("model", sort=False):
                row = {"fraction": fraction, "rows": own["rows"].iloc[0], "model": model}
                for measure in ("accuracy", "tail_ratio"):
                    row |= {measure: own[measure].mean(), f"{measure}_sd": own[measure].std()}
                row["seconds"] = own["seconds"].mean()
                if model != self._subject:
                    margins = (accuracies[self._subject] - accuracies[model]).to_numpy()
                    row |= paired_tests(margins, self._comparisons)
                rows.append(row)
        table = pd.DataFrame(rows)
        table = table.reindex(columns=list(dict.fromkeys([*table.columns, *_TESTS])))
        return table.astype(dict.fromkeys(("wins", "ties", "losses"), "Int64"))

    @property
    def notes(self) -> list[str]:
        """What a reader must know of the tests."""
        seeds, comparisons, title = (
            self.runs["seed"].nunique(),
            self._comparisons,
            MODELS[self._subject].title,
        )
        if not comparisons:
            return ["There is one model, so nothing is tested."]
        if seeds == 1:
            return ["There is one seed, so nothing is tested."]
        tests = self.summary.dropna(subset="margin")
        by_t, by_wilcoxon = ((tests[f"p_{name}_bonferroni"] < LEVEL).sum() for name in ("t", "wilcoxon"))
        notes = [
            f"A margin is {title}'s accuracy less the model's. Each p is one-sided, paired by seed, and "
            f"multiplied by the {comparisons} comparisons (Bonferroni).",
            f"{title} is better at p < {LEVEL} in {by_t} by the t test, and in {by_wilcoxon} by Wilcoxon's.",
            "The seeds' splits share rows, so the tests overstate the evidence for new data.",
        ]
        if seeds < (needed := seeds_for_wilcoxon(comparisons)):
            notes.append(
                f"With {seeds} seeds, Wilcoxon's test cannot reach {LEVEL}: that takes {needed} seeds."
            )
        if tests["ties"].any():
            notes.append("Wilcoxon's test leaves out the seeds that tie. Where all tie, both tests give 1.")
        if tests["p_t"].isna().any():
            notes.append("Where every seed has the same margin, there is no t test.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        """For `json.dumps`. What was not measured is None."""
        tables = {name: _records(getattr(self, name)) for name in ("summary", "runs")}
        return {"trials": self.trials, "comparisons": self._comparisons, "notes": self.notes, **tables}

    def save(self, folder: str | Path) -> None:
        """Writes the tables and plots. It refuses a folder that already holds any of them."""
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
            for name, draw in figures.items():
                draw(self.runs, titles).savefig(stage / f"{name}.png", dpi=150)

    def __repr__(self) -> str:
        blocks = [
            f"Test accuracy in percent on {self.runs['test_rows'].iloc[0]:,} rows: mean ± deviation over "
            f"{self.runs['seed'].nunique()} seeds, with {self.trials} trial{'s' * (self.trials > 1)} "
            "for each model."
        ]
        for fraction, rows in self.summary.groupby("fraction"):
            lines = [_HEADER, *map(_cells, rows.itertuples())]
            widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
            table = ["  ".join([x[0].ljust(widths[0]), *map(str.rjust, x[1:], widths[1:])]) for x in lines]
            title = f"{100 * fraction:g}% of the training data: {rows['rows'].iloc[0]:,} rows"
            blocks.append("\n".join([title, *table]))
        return "\n\n".join([*blocks, "\n".join(textwrap.fill(note, 100) for note in self.notes)])

    @property
    def _subject(self) -> str:
        return self.runs["model"].iloc[0]

    @property
    def _comparisons(self) -> int:
        return (self.runs["model"].nunique() - 1) * self.runs["fraction"].nunique()


def prepare_folder(folder: Path) -> None:
    if taken := [name for name in FILES if os.path.lexists(folder / name)]:
        raise FileExistsError(f"{folder} already holds {taken[0]}; choose another folder for this study")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"cannot write to {folder}")


_HEADER = ["model", "accuracy", "tau", "s/fit", "margin", "won-tied-lost", "p t", "p Wilcoxon"]


def _cells(row: Any) -> list[str]:
    def shown(value: float, form: str) -> str:
        return "-" if math.isnan(value) else format(value, form)

    return [
        MODELS[row.model].title,
        f"{row.accuracy:.1f}" + ("" if math.isnan(row.accuracy_sd) else f" ± {row.accuracy_sd:4.1f}"),
        shown(row.tail_ratio, ".2f"),
        shown(row.seconds, ".2f"),
        shown(row.margin, "+.2f"),
        "-" if math.isnan(row.margin) else f"{row.wins}-{row.ties}-{row.losses}",
        shown(row.p_t_bonferroni, ".2g"),
        shown(row.p_wilcoxon_bonferroni, ".2g"),
    ]


def _records(table: pd.DataFrame) -> list[dict[str, Any]]:
    return table.astype(object).where(table.notna(), None).to_dict("records")
