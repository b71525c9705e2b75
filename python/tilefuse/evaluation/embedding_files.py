"""Writes rows of features to .npz or .parquet as they come. The number of rows is not known beforehand."""

import abc
import contextlib
import importlib
import math
import shutil
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, ClassVar, Self

import numpy as np

from tilefuse.utils.extras import train_extra

if TYPE_CHECKING:
    import pyarrow as pa

_ROW_GROUP_BYTES = 2**25
_NAMES_AT_ONCE = 2**14


class Writer(abc.ABC):
    """`shapes` gives each float32 array's name, and the shape of one of its rows."""

    copies: ClassVar[int] = 1  # of the features that the disk must hold at once

    def __init__(self, path: Path, shapes: Mapping[str, Sequence[int]]) -> None:
        self.path, self.shapes, self.stack = path, shapes, contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self.stack:
            if error is None:
                self.finish()

    @abc.abstractmethod
    def write(self, names: list[str], arrays: list[np.ndarray]) -> None: ...

    @abc.abstractmethod
    def finish(self) -> None: ...


class NpzWriter(Writer):
    """An array's header has its length, so the rows wait in temporary files."""

    copies = 2

    def __enter__(self) -> Self:
        self.names: list[str] = []
        self.spools = [self.stack.enter_context(self._spool()) for _ in self.shapes]
        return self

    def write(self, names: list[str], arrays: list[np.ndarray]) -> None:
        self.names += names
        for spool, array in zip(self.spools, arrays, strict=True):
            spool.write(array.data)

    def finish(self) -> None:
        with zipfile.ZipFile(self.path, "w") as archive:
            text = np.dtype(f"U{max(map(len, self.names))}")
            with self._array(archive, "names", text, ()) as member:
                for start in range(0, len(self.names), _NAMES_AT_ONCE):
                    member.write(np.array(self.names[start : start + _NAMES_AT_ONCE], text).tobytes())
            for (name, shape), spool in zip(self.shapes.items(), self.spools, strict=True):
                spool.seek(0)
                with self._array(archive, name, np.dtype(np.float32), shape) as member:
                    shutil.copyfileobj(spool, member, 2**22)

    def _spool(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self.path.parent)

    def _array(self, archive: zipfile.ZipFile, name: str, dtype: np.dtype, shape: Sequence[int]) -> IO[bytes]:
        member = archive.open(f"{name}.npy", "w", force_zip64=True)
        header = {"descr": dtype.str, "fortran_order": False, "shape": (len(self.names), *shape)}
        np.lib.format.write_array_header_1_0(member, header)
        return member


class ParquetWriter(Writer):
    """A row's features are a list of fixed size, and its patches are such lists nested."""

    def __enter__(self) -> Self:
        import pyarrow as pa
        import pyarrow.parquet as pq

        self.pending: list[pa.RecordBatch] = []
        schema = self._batch([], [np.empty((0, *shape), np.float32) for shape in self.shapes.values()]).schema
        # Floats do not repeat, so a dictionary of them would only cost time.
        self.file = self.stack.enter_context(pq.ParquetWriter(self.path, schema, use_dictionary=False))
        return self

    def write(self, names: list[str], arrays: list[np.ndarray]) -> None:
        self.pending.append(self._batch(names, arrays))
        row_bytes = 4 * sum(map(math.prod, self.shapes.values()))
        if row_bytes * sum(map(len, self.pending)) >= _ROW_GROUP_BYTES:
            self.finish()

    def finish(self) -> None:
        import pyarrow as pa

        if self.pending:
            self.file.write_table(pa.Table.from_batches(self.pending))
        self.pending = []

    def _batch(self, names: list[str], arrays: list[np.ndarray]) -> "pa.RecordBatch":
        import pyarrow as pa

        # Parquet's text is UTF-8, which a file's name need not be.
        columns = {
            "names": pa.array([x.encode(errors="backslashreplace").decode() for x in names], pa.string())
        }
        for name, array in zip(self.shapes, arrays, strict=True):
            columns[name] = pa.array(array.reshape(-1))
            for length in reversed(array.shape[1:]):
                columns[name] = pa.FixedSizeListArray.from_arrays(columns[name], length)
        return pa.record_batch(columns)


def writer_for(path: Path) -> type[Writer]:
    if path.suffix.lower() == ".npz":
        return NpzWriter
    if path.suffix.lower() != ".parquet":
        raise ValueError(f"the embeddings' file must end in .npz or .parquet; got {path}")
    with train_extra():
        importlib.import_module("pyarrow")
    return ParquetWriter
