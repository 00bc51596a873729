"""Shows progress and results in Jupyter."""

import html
import sys
from collections.abc import Mapping, Sequence
from typing import Any

_MAX_ROWS = 20


def is_open() -> bool:
    """Returns whether this process is the kernel of a notebook."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def table(caption: str, rows: Sequence[Mapping[str, Any]]) -> str:
    """Returns the first rows as HTML, without the columns that are empty."""
    import pandas as pd  # It is slow to import.

    shown = pd.DataFrame(rows[:_MAX_ROWS]).dropna(axis="columns", how="all")
    more = f"<p>and {len(rows) - _MAX_ROWS:,} more</p>" if len(rows) > _MAX_ROWS else ""
    return f"<p>{html.escape(caption)}</p>{shown.to_html(index=False, na_rep='')}{more}"


class NotebookBar:
    """One output of a cell, which is replaced at each update. It needs no widgets."""

    def __init__(self) -> None:
        self._output: Any = None

    def update(self, done: int, total: int | None, text: str) -> None:
        """Shows how much of `total` is done, or a bar without an end if that is None."""
        from IPython.display import display

        share = f' value="{done}" max="{total}"' if total else ""
        markup = f"<progress{share}></progress> <code>{html.escape(text)}</code>"
        content = {"text/html": markup, "text/plain": text}
        if self._output:
            self._output.update(content, raw=True)
        else:
            self._output = display(content, raw=True, display_id=True)
