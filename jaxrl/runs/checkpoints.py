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

FORMAT_VERSION = 2
_KEPT = 2
_RECORD = "record.json"


def saved(folder: Path) -> list[Path]:
    """The complete checkpoints, oldest first."""
    complete = [path for path in folder.glob("*") if path.name.isdecimal()]
    return sorted(complete, key=lambda path: int(path.name))


def save(folder: Path, step: int, states: list[PyTree], record: dict[str, Any]) -> None:
    """Writes a new folder and then renames it: overwriting would lose both on a kill.

    `states` has one for each cohort, in NumPy, with a leading axis for the members.
    """
    final, partial = folder / str(step), folder / "partial"
    if final.exists():
        return
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    arrays = {name: x for name, x in files.named(states).items() if x.size}
    with _checkpointer() as checkpointer:
        checkpointer.save(partial.resolve() / "state", _rename(arrays, "/", "."))
    text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2)
    files.write_whole(partial / _RECORD, text.encode())
    partial.rename(final)
    for old in saved(folder)[:-_KEPT]:
        shutil.rmtree(old)


def read_record(checkpoint: Path) -> dict[str, Any]:
    version, record = _versioned_record(checkpoint)
    if version == 1:
        record["iterations"] = [record.pop("iteration")]
    return record


def _versioned_record(checkpoint: Path) -> tuple[int, dict[str, Any]]:
    try:
        record: dict[str, Any] = json.loads((checkpoint / _RECORD).read_bytes())
    except (OSError, ValueError) as error:
        raise _damaged(checkpoint, error) from error
    version = record.pop("format_version", None)
    files.check_version(checkpoint, version, FORMAT_VERSION)
    return version, record


def read_state(checkpoint: Path, like: list[PyTree]) -> list[PyTree]:
    try:
        with _checkpointer() as checkpointer:
            arrays = _rename(checkpointer.restore(checkpoint.resolve() / "state"), ".", "/")
    except Exception as error:  # Orbax has no error class of its own
        raise _damaged(checkpoint, error) from error
    if _versioned_record(checkpoint)[0] == 1:  # one member, with no axis for it
        arrays = {f"0/{name}": np.asarray(x)[None] for name, x in arrays.items()}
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
    import orbax.checkpoint as ocp  # slow to import: see `folder.import_writers`

    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    # With OCDBT, Orbax reads the path as a glob pattern, and under a folder such as "run[1]" it
    # writes a checkpoint that cannot be opened.
    logging.getLogger("absl").addFilter(_is_news)
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
