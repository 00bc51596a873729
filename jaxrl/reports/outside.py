"""Reads the CSV files in which a user gives outside scores."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrl.config import parsers
from jaxrl.errors import ErrorCollector, UsageError


def read_rows(
    path: Path, texts: Sequence[str], numbers: Sequence[str], optional: Sequence[str] = ()
) -> list[dict[str, Any]]:
    """Returns the rows below a header, with the number of each as its "line".

    Args:
        path: A file whose cells are separated by commas, semicolons or tabs.
        texts: The columns of text, in which no cell may be empty.
        numbers: The columns of numbers, in which an empty cell is None.
        optional: Columns of text that the file may lack.
    """
    try:
        text = path.read_text("utf-8-sig")
        header, lines = _split(text, [*texts, *numbers], path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except (UnicodeDecodeError, csv.Error):
        raise UsageError(f"{path} is not a CSV file in UTF-8. Save it as one.") from None
    width = max(number for number, name in enumerate(header, 1) if name)
    errors = ErrorCollector()
    rows = []
    for line, cells in lines:
        with errors.noted(f"{path}, line {line}: "):
            if any(cells[width:]):
                raise UsageError(
                    "it has more cells than the header. Put text with a comma in quotes."
                )
            named = dict(zip(header, cells, strict=False))
            row: dict[str, Any] = {name: named.get(name, "") for name in [*texts, *optional]}
            for name in (name for name in texts if not row[name]):
                raise UsageError(f"its {name} is empty.")
            rows.append(row | {x: _number(x, named.get(x, "")) for x in numbers} | {"line": line})
    errors.raise_if_any()
    if not rows:
        raise UsageError(f"{path} has no rows below its header.")
    return rows


def _split(
    text: str, needed: Sequence[str], path: Path
) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Returns the first line that names the needed columns, and the numbered lines after it."""
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        lines = [(reader.line_num, [" ".join(x.split()) for x in cells]) for cells in reader]
        for index, (_, cells) in enumerate(lines):
            header = [cell.lower() for cell in cells]
            if all(header.count(name) == 1 for name in needed):
                return header, [x for x in lines[index + 1 :] if any(x[1]) and x[1] != cells]
    raise UsageError(f"{path} needs a header that names each of these once: {', '.join(needed)}.")


def _number(name: str, cell: str) -> float | None:
    try:
        return parsers.number(cell.replace("\N{MINUS SIGN}", "-")) if cell else None
    except ValueError:
        raise UsageError(
            f"{name} = {cell!r:.50}: it must be a finite number such as -1234.5, or empty."
        ) from None
