"""Writes and reads a checkpoint's `buffers.zip`, which holds the filled part of replay buffers.

The arrays are laid end to end as one string of bytes. Each entry of the zip is a block of that
string, named by its offset, and blocks of zeros are left out. A buffer may fill most of the memory,
so it is never copied whole.
"""

import json
import math
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

Parts = Mapping[str, Sequence[np.ndarray]]  # Each array is split along its first axis.
_INDEX = "arrays.json"
_BLOCK = 2**18
_ALIGNMENT = 64


def save(path: Path, arrays: Parts) -> None:
    """Writes named arrays, each of which is given as a list of its parts."""
    index = {}
    offset = 0
    with zipfile.ZipFile(path, "w") as archive:
        for name, parts in arrays.items():
            offset += -offset % _ALIGNMENT
            shape = [sum(map(len, parts)), *parts[0].shape[1:]]
            index[name] = {"dtype": parts[0].dtype.name, "shape": shape, "offset": offset}
            for part in parts:
                content = part.ravel().view(np.uint8)
                for start in range(0, len(content), _BLOCK):
                    block = content[start : start + _BLOCK]
                    if np.count_nonzero(block):
                        archive.writestr(str(offset + start), block.data)
                offset += len(content)
        archive.writestr(_INDEX, json.dumps({"size": offset, "arrays": index}))


def read(path: Path, scratch: Path) -> dict[str, np.ndarray]:
    """Returns the arrays, memory-mapped from a nameless temporary file in the folder `scratch`."""
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryFile(dir=scratch) as file:
        index = json.loads(archive.read(_INDEX))
        for name in archive.namelist():
            if name != _INDEX:
                with archive.open(name) as block:
                    file.seek(int(name))
                    file.write(block.read(_BLOCK))  # Reading checks its CRC.
        file.truncate(index["size"])
        content = np.memmap(file, mode="r")
    arrays = {}
    for name, entry in index["arrays"].items():
        flat = np.frombuffer(content, entry["dtype"], math.prod(entry["shape"]), entry["offset"])
        arrays[name] = flat.reshape(entry["shape"])
    return arrays
