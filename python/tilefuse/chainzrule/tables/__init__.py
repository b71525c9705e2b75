"""Fits ChainzRule to CSV, TSV, Excel and parquet files, as people save them. See docs/tables.md."""

from typing import TYPE_CHECKING, Any

from tilefuse.utils.extras import train_extra

with train_extra():
    from tilefuse.chainzrule.tables.table import Reading

if TYPE_CHECKING:
    from tilefuse.chainzrule.tables.model import TableModel, TableWarning

__all__ = ["Reading", "TableModel", "TableWarning"]


def __getattr__(name: str) -> Any:
    """Imports the model lazily: scikit-learn takes seconds to import, and reading a file does not need it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with train_extra():
        from tilefuse.chainzrule.tables import model

    return getattr(model, name)
