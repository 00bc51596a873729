"""A checkpoint's `buffers.zip`: the filled part of the replay buffers.

The arrays count as one string of bytes, and each entry is a block of it, named by its offset.
Blocks of zeros are left out. A buffer may fill most of the memory, so none is ever copied whole.
"""

import json
import math
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

Parts = Mapping[str, Sequence[np.ndarray]]  # each array, in pieces along its first axis
_INDEX = "arrays.json"
_BLOCK = 2**18
_ALIGNMENT = 64


def save(path: Path, arrays: Parts) -> None:
    index, offset = {}, 0
    with zipfile.ZipFile(path, "w") as archive:
        for name, parts in arrays.items():
            offset += -offset % _ALIGNMENT
            shape = [sum(map(len, parts)), *parts[0].shape[1:]]
            index[name] = {"dtype": parts[0].dtype.name, "shape": shape, "offset": offset}
            for part in parts:
                content = part.ravel().view(np.uint8)
                for start in range(0, len(content), _BLOCK):
                    if np.count_nonzero(block := content[start : start + _BLOCK]):
                        archive.writestr(str(offset + start), block.data)
                offset += len(content)
        archive.writestr(_INDEX, json.dumps({"size": offset, "arrays": index}))


def read(path: Path, scratch: Path) -> dict[str, np.ndarray]:
    """The arrays, mapped from a file without a name in the folder `scratch`."""
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryFile(dir=scratch) as file:
        index = json.loads(archive.read(_INDEX))
        for name in archive.namelist():
            if name != _INDEX:
                with archive.open(name) as block:
                    file.seek(int(name))
                    file.write(block.read(_BLOCK))  # which checks its CRC
        file.truncate(index["size"])
        content = np.memmap(file, mode="r")
    return {
        name: np.frombuffer(content, x["dtype"], math.prod(x["shape"]), x["offset"]).reshape(
            x["shape"]
        )
        for name, x in index["arrays"].items()
    }
