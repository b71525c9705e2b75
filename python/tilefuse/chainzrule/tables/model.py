"""`TableModel`: a ChainzRule estimator together with its table preprocessing. See docs/tables.md."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from tilefuse.chainzrule import state
from tilefuse.chainzrule.tables import explaining, fitting, matching, storage
from tilefuse.chainzrule.tables.columns import Column, inputs
from tilefuse.chainzrule.tables.dataset import Dataset
from tilefuse.chainzrule.tables.encoder import TextEncoder
from tilefuse.chainzrule.tables.holdout import holdout_mask
from tilefuse.chainzrule.tables.leakage import note_leaks
from tilefuse.chainzrule.tables.reader import Source, read_table
from tilefuse.chainzrule.tables.scores import baseline_prediction, score
from tilefuse.chainzrule.tables.table import Reading, Table, format_lines, quoted
from tilefuse.chainzrule.tables.target import Target
from tilefuse.utils.checks import check_integer

Names = Sequence[str | int]


class TableModel:
    """A ChainzRule model of a table: the Python form of `tilefuse chainz fit` and `predict`.

    Create one with `fit` or `load`. A table is a DataFrame or the path of a file. A column
    is given by its name or by its position from 1, where -1 is the last.

    Attributes:
        report: What `tilefuse chainz fit --json` prints: `rows`, `header`, `target`, `task`, `classes`,
            `columns`, `notes`, `text_encoder`, `held_out` (the scores), `importances`, `tau` (the tail
            ratio), `epochs` and `seed`.

    Example:
        >>> import pandas as pd
        >>> from tilefuse.chainzrule.tables import TableModel
        >>> incomes, repaid = ["$900", "$1200", "$5000", "$6500"] * 15, ["no", "no", "yes", "yes"] * 15
        >>> pd.DataFrame({"income": incomes, "repaid": repaid}).to_csv("loans.csv", index=False)
        >>> TableModel.fit("loans.csv", "repaid", max_epochs=5).save("loans.model")
        >>> result = TableModel.load("loans.model").predict(pd.DataFrame({"income": ["$1000", "$6000"]}))
        >>> list(result.columns)
        ['prediction', 'probability_no', 'probability_yes']
        >>> result["prediction"].tolist()
        ['no', 'yes']
    """

    def __init__(
        self,
        estimator: Any,
        target: Target,
        columns: list[Column],
        text: TextEncoder,
        guess: float,
        report: dict[str, Any],
    ) -> None:
        self._estimator = estimator
        self._target = target
        self._columns = columns
        self._used = [x for x in columns if x.kind != "ignored"]
        self._text = text
        self._guess = guess  # the baseline's constant prediction
        self.report = report

    @classmethod
    def fit(
        cls,
        table: Source,
        target: str | int,
        *,
        task: str | None = None,
        order: Sequence[Any] = (),
        number: Names = (),
        date: Names = (),
        category: Names = (),
        text: Names = (),
        ignore: Names = (),
        reading: Reading | None = None,
        text_encoder: str | os.PathLike[str] | None = None,
        holdout: float = 0.2,
        group: str | int | None = None,
        time: str | int | None = None,
        weight: str | int | None = None,
        seed: int = 0,
        device: str = "auto",
        **parameters: Any,
    ) -> "TableModel":
        """Fits a model, scores it on held-out rows, and refits it on all rows.

        Each column's kind is inferred unless an argument names it. Anything that was skipped or assumed is
        reported as a `TableWarning`.

        Args:
            table: A DataFrame, or the path of a file.
            target: The column to predict. Rows where it is missing are dropped.
            task: "classification", "regression" or "ordinal". By default it is inferred from the target.
            order: The classes from lowest to highest. Giving it makes the task ordinal.
            number: Columns to read as numbers.
            date: Columns to read as dates or times.
            category: Columns to read as categories.
            text: Columns to embed as free text.
            ignore: Columns to leave out.
            reading: Options for parsing the file.
            text_encoder: The hub name or folder of a sentence-transformers model. The default,
                all-MiniLM-L6-v2, is downloaded on first use.
            holdout: The fraction of the rows to score on, at most 0.5. With 0 there is one fit and no score.
            group: A column, such as a patient's number, whose rows are held out together. It is no input.
            time: A column of dates or numbers. The latest rows are held out.
            weight: A column of the rows' weights in training. It is no input.
            seed: Seeds the split, the initial weights and the batch order.
            device: Where to train and embed: "auto", "cpu", "cuda" or "cuda:N".
            **parameters: Passed to the estimator, such as `dreg`, `max_epochs` or `class_weight`.

        Raises:
            ValueError: If the table cannot be read. The message names the line, the value and the fix.
        """
        kinds = {"number": number, "date": date, "category": category, "text": text, "ignored": ignore}
        classes = [order] if isinstance(order, str) else [str(x) for x in order]
        roles = {"--group": group, "--time": time, "--weight": weight}
        data = Dataset.read(
            table, target, task=task, order=classes, kinds=kinds, roles=roles, reading=reading
        )
        model = fit_model(
            data, TextEncoder(text_encoder, device), holdout, seed, parameters | {"device": device}
        )
        _warn(model.report["notes"])
        return model

    def predict(
        self,
        table: Source,
        *,
        keep: Names = (),
        explain: int = 0,
        reading: Reading | None = None,
        text_encoder: str | os.PathLike[str] | None = None,
        device: str = "auto",
    ) -> pd.DataFrame:
        """Predicts each data row of a table.

        Columns are matched by name if this table and the training table both have a header, and otherwise
        by position. The target column is optional.

        Args:
            table: A DataFrame, or the path of a file.
            keep: Input columns to copy into the result, as text.
            explain: How many of each row's largest attributions to add, as the text columns `reason_1`,
                `reason_2` and so on. See `explain`.
            reading: Options for parsing the file.
            text_encoder: The text encoder's new location, if it has moved since training.
            device: Where the text encoder runs.

        Returns:
            One row per input row, with the kept columns, `prediction`, and `probability_CLASS` for each
            class. Its `attrs` hold the tail ratios `tau` and `training_tau`, the `score` (None without a
            target column) and the `notes`.
        """
        frame = self._predict(table, keep, explain, reading, text_encoder, device)
        _warn(frame.attrs["notes"])
        return frame

    def explain(
        self,
        table: Source,
        *,
        reading: Reading | None = None,
        text_encoder: str | os.PathLike[str] | None = None,
        device: str = "auto",
    ) -> pd.DataFrame:
        """Returns how much each column moved each row's prediction away from the average row's.

        For regression that is in the target's units. For classes it is in log-odds, towards the predicted
        class, or for ordered ones towards a higher class. See `ChainzRuleClassifier.explain`.

        Args:
            table: A DataFrame, or the path of a file.
            reading: Options for parsing the file.
            text_encoder: The text encoder's new location, if it has moved since training.
            device: Where the text encoder runs.
        """
        rows, positions, _ = self._read(table, reading)
        X = self._inputs(rows, positions, text_encoder, device)
        found = explaining.attributions(self._estimator, X, self._used)
        _warn(rows.notes)
        return found.set_axis(table.index) if isinstance(table, pd.DataFrame) else found

    def _read(self, table: Source, reading: Reading | None) -> tuple[Table, list[int], int | None]:
        columns, has_header = [*self._columns, self._target], self.report["header"]
        rows = read_table(table, reading, matching.header_hints(columns, has_header))
        return rows, *matching.match(rows, columns, self._target, has_header)

    def _inputs(self, rows: Table, positions: list[int], text_encoder: Any, device: str) -> pd.DataFrame:
        encoder = dataclasses.replace(self._text, name=text_encoder or self._text.name, device=device)
        return inputs(rows, self._used, positions, encoder)

    def _predict(
        self,
        table: Source,
        keep: Names,
        explain: int,
        reading: Reading | None,
        text_encoder: Any,
        device: str,
        copy: Callable[[Table, int], np.ndarray] = lambda rows, position: rows.cells[:, position],
    ) -> pd.DataFrame:
        """`predict`. `copy` gives the values of a kept column."""
        check_integer("explain", int(explain), least=0)
        rows, positions, target_position = self._read(table, reading)
        kept = [rows.find("--keep", x) for x in ([keep] if isinstance(keep, str | int) else keep)]
        X = self._inputs(rows, positions, text_encoder, device)
        predicted = self._estimator.predict(X)
        frame = pd.DataFrame({"prediction": predicted})
        if self._target.kind != "regression":
            frame["prediction"] = _cast_labels(self._target.classes)[predicted]
            names = [f"probability_{x}" for x in self._target.classes]
            frame = frame.join(pd.DataFrame(self._estimator.predict_proba(X), columns=names))
        if explain:
            found = explaining.attributions(self._estimator, X, self._used)
            frame = frame.join(explaining.reasons(found, rows.cells[:, positions], explain))
        copies = {"input_" * (rows.names[x] in frame) + rows.names[x]: copy(rows, x) for x in kept}
        frame = pd.DataFrame(copies, index=frame.index).join(frame)
        if isinstance(table, pd.DataFrame):
            frame.index = table.index
        frame.attrs = {
            "tau": self._estimator.tail_ratio(X),
            "training_tau": self.report["tau"],
            "score": None if target_position is None else self._score(rows, target_position, predicted),
            "notes": rows.notes,
        }
        return frame

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model atomically, as one safetensors file with JSON metadata and a checksum."""
        estimator, tensors = state.to_state(self._estimator)
        description = {
            "estimator": estimator,
            "target": dataclasses.asdict(self._target),
            "columns": [dataclasses.asdict(x) for x in self._columns],
            "text_encoder": None if self._text.probe is None else str(self._text.name),
            "guess": self._guess,
            "report": self.report,
        }
        tensors = {f"network/{name}": x for name, x in tensors.items()}
        if self._text.probe is not None:
            tensors["text_probe"] = torch.tensor(self._text.probe)
        storage.write_model(Path(path), description, tensors)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "TableModel":
        """Loads a file written by `save`. No code from the file is run.

        Raises:
            ValueError: If the file is missing, damaged, not a model, or in a newer format.
        """
        try:
            saved, tensors = storage.read_model(Path(path))
            probe = tensors.pop("text_probe").numpy() if saved["text_encoder"] else None
            weights = {name.removeprefix("network/"): x for name, x in tensors.items()}
            estimator = state.from_state(saved["estimator"], weights)
            columns = [Column(**x) for x in saved["columns"]]
            text = TextEncoder(saved["text_encoder"], probe=probe)
            return cls(estimator, Target(**saved["target"]), columns, text, saved["guess"], saved["report"])
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from error

    def _score(self, table: Table, position: int, predicted: np.ndarray) -> dict[str, Any] | None:
        try:
            true = self._target.read(table, position)
        except ValueError as error:  # a bad target column must not block the predictions
            table.note(f"No score: {error}.")
            return None
        if self._target.kind != "regression" and (new := true < 0).any():
            first = quoted(table.cells[new.argmax(), position])
            table.note(f"A new class, such as {first}, counts as wrong ({format_lines(table.lines[new])}).")
        known = ~np.isnan(true)
        return score(self._target, true[known], predicted[known], self._guess) if known.any() else None


class TableWarning(UserWarning):
    """Warns that part of a table was skipped, or that something about it was assumed.

    Example:
        >>> import warnings
        >>> import pandas as pd
        >>> from tilefuse.chainzrule.tables import TableModel, TableWarning
        >>> table = pd.DataFrame({"x": [0.5, 2.5] * 6, "y": ["a", "b"] * 5 + ["a", None]})
        >>> with warnings.catch_warnings(action="error", category=TableWarning):
        ...     TableModel.fit(table, "y", max_epochs=1)
        Traceback (most recent call last):
        tilefuse.chainzrule.tables.model.TableWarning: Left out line 12, with no 'y'.
    """


def fit_model(
    data: Dataset,
    text: TextEncoder,
    holdout: float,
    seed: int,
    parameters: dict[str, Any],
    on_stage: Callable[[str], None] = lambda stage: None,
) -> TableModel:
    """Like `TableModel.fit`, on a data set that is already read. `on_stage` receives progress messages."""
    estimator, y = fitting.new_estimator(data.target, random_state=seed, **parameters), data.targets()
    is_test = holdout_mask(data, y, holdout, seed)
    X = data.inputs(text)
    note_leaks(data, X, y)
    scores = fitting.fit_and_score(estimator, data, X, is_test, on_stage)
    report = data.summary() | {
        "text_encoder": str(text.name) if data.has_text else None,
        "held_out": scores,
        "importances": explaining.importances(estimator, X, data.used),
        "tau": estimator.tail_ratio(X),
        "epochs": estimator.n_iter_,
        "seed": seed,
    }
    return TableModel(estimator, data.target, data.columns, text, baseline_prediction(data.target, y), report)


def _cast_labels(classes: Sequence[str]) -> np.ndarray:
    """Casts class names to int or bool if they print the same afterwards."""
    if all(x.removeprefix("-").isdecimal() and len(x) < 16 and str(int(x)) == x for x in classes):
        return np.array([int(x) for x in classes])
    return np.array([x == "True" for x in classes] if set(classes) == {"False", "True"} else classes, object)


def _warn(notes: list[str]) -> None:
    for note in notes:
        warnings.warn(note, TableWarning, stacklevel=3)
