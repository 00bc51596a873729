"""Files that only grow during a run, and that a resume cuts back to their size at a checkpoint."""

from collections.abc import Mapping
from pathlib import Path

from jaxrl.storage import files


class AppendOnlyFiles:
    """Appends to files in one folder, and keeps track of their sizes.

    It keeps no file open, since a population can have more files than a process may open.

    Args:
        folder: The folder that the files' names are relative to.
        saved_sizes: What `sizes` returned for the checkpoint, or None for a new run.
    """

    def __init__(self, folder: Path, saved_sizes: Mapping[str, int] | None) -> None:
        self._folder = folder
        self._saved_sizes = saved_sizes or {}
        self._sizes: dict[str, int] = {}
        self._unsynced: set[str] = set()

    def rewind(self, name: str, text: bool = True) -> int:
        """Creates a file or cuts it back to its saved size, and returns the new size.

        A `text` file that someone has made shorter than that keeps its whole lines.
        """
        path = self._folder / name
        size = self._saved_sizes.get(name, 0)
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            if text and file.tell() < size:
                size = path.read_bytes().rfind(b"\n") + 1
            self._sizes[name] = file.truncate(min(file.tell(), size))
        return self._sizes[name]

    def append(self, name: str, content: bytes) -> None:
        """Adds `content` to the end of a file."""
        with (self._folder / name).open("ab") as file:
            file.write(content)
            self._sizes[name] = file.tell()
        self._unsynced.add(name)

    def sizes(self) -> dict[str, int]:
        """Returns the size of each file in bytes."""
        return dict(self._sizes)

    def sync(self) -> None:
        """Waits until everything that has been written would survive a power cut."""
        while self._unsynced:
            files.sync(self._folder / self._unsynced.pop())
