"""The options and the checks that the commands share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilefuse.cli.errors import UsageError, as_usage_error, require_extra, require_writable
from tilefuse.cli.terminal import option

if TYPE_CHECKING:
    from tilefuse.chainzrule.tables import Reading
    from tilefuse.chainzrule.tables.dataset import Dataset


def _columns(text: str) -> Any:
    return option("Columns", f"{text} Repeat it for more.", metavar="COLUMN")


TableFile = Annotated[
    Path, typer.Argument(help="A CSV, TSV, xlsx, xls or parquet file. Text may be compressed.")
]
TargetColumn = Annotated[
    str, typer.Option(help="The column to predict: its name, or its position from 1 (-1 is the last).")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing --out file.")]

Numbers = Annotated[list[str] | None, _columns("A column of numbers.")]
Dates = Annotated[list[str] | None, _columns("A column of dates or times.")]
Categories = Annotated[list[str] | None, _columns("A column of categories.")]
Texts = Annotated[list[str] | None, _columns("A column of free text.")]
Ignored = Annotated[list[str] | None, _columns("A column to leave out.")]
Encoder = Annotated[
    str | None, option("Columns", "For free text: a sentence-transformers model, by hub name or folder.")
]

Header = Annotated[
    bool | None, option("File", "Whether the first row names the columns.", "--header/--no-header")
]
Sheet = Annotated[str | None, option("File", "A workbook's sheet: its name, or its position from 1.")]
Encoding = Annotated[str, option("File", "The text encoding, such as cp1252 or utf-16.")]
Separator = Annotated[str | None, option("File", "The character between cells, or the word tab.")]
Decimal = Annotated[str | None, option("File", "The decimal mark: a point or a comma.")]
DateOrder = Annotated[str | None, option("File", "dmy or mdy, for dates like 01/02/2024.", "--dates")]


def require_packages(*files: Path | None) -> None:
    require_extra("pandas", "sklearn", "safetensors")
    if any(x is not None and x.suffix.lower() in (".xlsx", ".xlsm", ".xls") for x in files):
        require_extra("openpyxl", "python_calamine")


def reading(
    header: bool | None,
    sheet: str | None,
    encoding: str,
    separator: str | None,
    decimal: str | None,
    dates: str | None,
) -> "Reading":
    from tilefuse.chainzrule.tables import Reading

    with as_usage_error():
        return Reading(
            header=header, sheet=sheet, encoding=encoding, separator=separator, decimal=decimal, dates=dates
        )


def read_dataset(table: Path, target: str, **choices: Any) -> "Dataset":
    from tilefuse.chainzrule.tables.dataset import Dataset

    with as_usage_error():
        data = Dataset.read(table, target, **choices)
    require_extra("accelerate", *["sentence_transformers"] * data.has_text)
    return data


def check_output_file(out: Path, inputs: list[Path], overwrite: bool) -> None:
    """Checks that `out` is writable and is not one of `inputs`, including through a link."""
    if out.exists():
        for source in inputs:
            if source.exists() and os.path.samefile(out, source):
                raise UsageError(f"--out would overwrite {source}, which is an input; name another file")
        if not out.is_file():
            raise UsageError(f"--out must name a file; {out} is {'a folder' if out.is_dir() else 'not one'}")
        if not overwrite:
            raise UsageError(f"--out: {out} exists; name another file, or give --overwrite")
    require_writable("--out", Path(os.path.realpath(out)) if out.is_symlink() else out)


def check_device(name: str) -> None:
    if name not in ("auto", "cpu"):
        from tilefuse.utils.devices import find_device

        find_device(name)
