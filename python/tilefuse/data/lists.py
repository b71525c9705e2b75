"""A text file with the path of one image on each line."""

import posixpath
from pathlib import Path

_MAX_BYTES = 2**31


def read_paths(file: Path) -> list[str]:
    """In the file's order, once each. Relative paths start at the file's folder."""
    if file.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{file} is larger than 2 GiB, the limit for a list of paths")
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8") from error
    # Windows' "Copy as path" and spreadsheets add quotes.
    paths = [path for line in lines if (path := line.strip().strip('"'))]
    if not paths:
        raise ValueError(f"{file} lists no paths")
    if any("\0" in path for path in paths):
        raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8")
    return list(dict.fromkeys(posixpath.normpath(posixpath.expanduser(path)) for path in paths))
