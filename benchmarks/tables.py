"""The Markdown tables that the docs quote."""

from collections.abc import Container, Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Iterable[object]], words: Container[int] = (0,)) -> str:
    """The columns whose indices are in `words` are left-aligned. The others are right-aligned."""
    rule = ["---" if column in words else "---:" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in (header, rule, *rows))
