"""`checkpoints/STEP/`: the training state as named arrays, and a record of the run so far."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.errors import UsageError
from jaxrl.runs import files
from jaxrl.types import PyTree

FORMAT_VERSION = 1
_KEPT = 2
_RECORD = "record.json"


def saved(folder: Path) -> list[Path]:
    """The complete checkpoints, oldest first."""
    complete = [path for path in folder.glob("*") if path.name.isdecimal()]
    return sorted(complete, key=lambda path: int(path.name))


def save(folder: Path, step: int, state: PyTree, record: dict[str, Any]) -> None:
    """Writes a new folder and then renames it: overwriting would lose both on a kill."""
    final, partial = folder / str(step), folder / "partial"
    if final.exists():
        return
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    arrays = {name: x for name, x in files.named(jax.device_get(state)).items() if x.size}
    with _checkpointer() as checkpointer:
        checkpointer.save(partial.resolve() / "state", _rename(arrays, "/", "."))
    text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2)
    files.write_whole(partial / _RECORD, text.encode())
    partial.rename(final)
    for old in saved(folder)[:-_KEPT]:
        shutil.rmtree(old)


def read_record(checkpoint: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads((checkpoint / _RECORD).read_bytes())
    except (OSError, ValueError) as error:
        raise _damaged(checkpoint, error) from error
    files.check_version(checkpoint, record.pop("format_version", None), FORMAT_VERSION)
    return record


def read_state(checkpoint: Path, like: PyTree) -> PyTree:
    try:
        with _checkpointer() as checkpointer:
            arrays = _rename(checkpointer.restore(checkpoint.resolve() / "state"), ".", "/")
    except Exception as error:  # Orbax has no error class of its own
        raise _damaged(checkpoint, error) from error
    # Orbax refuses empty arrays, so they are not stored.
    empty = {name: np.zeros(x.shape) for name, x in files.named(like).items() if not x.size}
    return files.from_named({**arrays, **empty}, like, checkpoint)


def _damaged(checkpoint: Path, error: Exception) -> UsageError:
    cause = str(error).partition("\n")[0][:200]
    return UsageError(
        f"{checkpoint} is damaged ({cause}). Remove it to resume from an earlier one."
    )


def _rename(arrays: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    return {name.replace(old, new): x for name, x in arrays.items()}


def _is_news(record: logging.LogRecord) -> bool:
    return "Skipping merge of OCDBT" not in record.getMessage()


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # slow to import, so not before training starts

    # With OCDBT, Orbax reads the path as a glob pattern, and under a folder such as "run[1]" it
    # writes a checkpoint that cannot be opened.
    logging.getLogger("absl").addFilter(_is_news)
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False))
