"""Makes and saves Matplotlib figures, without a display and without pyplot's global state."""

import functools
import io
from pathlib import Path
from typing import TYPE_CHECKING

from jaxrl.storage import files

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new(width: float, height: float) -> "Figure":
    """Returns an empty figure of a size in inches, which a notebook can show."""
    from matplotlib.figure import Figure  # It is slow to import.

    figure = Figure(figsize=(width, height))
    figure._repr_png_ = functools.partial(_as_png, figure)  # type: ignore[attr-defined]
    return figure


def save(figure: "Figure", path: Path) -> None:
    """Writes a figure in the format that the path's suffix names."""
    with files.watching_room(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower(), dpi=130, bbox_inches="tight")


def _as_png(figure: "Figure") -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", bbox_inches="tight")
    return image.getvalue()
