"""Reads an expert's episodes, in any of four formats. Nothing that a file holds is run as code."""

import hashlib
import json
import math
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl import spaces
from jaxrl.core.types import PyTree
from jaxrl.data import dataset
from jaxrl.errors import UsageError
from jaxrl.runtime import xla
from jaxrl.spaces import convert

_COPIES = 4  # as it is read, in episodes, as one stream, and on the device
_UNREADABLE = (OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error)
_OBSERVATIONS = ("obs", "observations", "states")
_ACTIONS = ("actions", "acts")
_TERMINATIONS = ("terminated", "terminations", "terminals")
_OTHER_ENDS = ("dones", "truncated", "truncations", "timeouts")
_BASELINES = ("obs", "acs")


class Episode(NamedTuple):
    """Not yet checked against any env."""

    obs: PyTree  # [T], or with the final one [T + 1]
    action: PyTree  # [T]
    score: float
    terminated: bool | None  # None if the format does not say


class Source(NamedTuple):
    episodes: list[Episode]
    sha256: str  # of its files
    description: dict[str, Any] | None = None  # of a dataset of ours
    is_divided: bool = True  # if not, it does not say where episodes end, and passes for one


def read(source: str, most: int | None) -> Source:
    """At least the first `most` episodes, if it has so many. Errors do not name the source."""
    path = Path(source)
    if path.is_file():
        return _of_npz(path)
    home = Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari/datasets")
    for folder in (path, path / "data", home / source / "data"):
        if (folder / "metadata.json").is_file():
            return Source(_of_minari(folder, most), _sha256(sorted(folder.rglob("*"))))
    raise UsageError(
        f"there is no such file, and no Minari dataset there or in {home}. "
        "`jaxrl record RUN --dataset FILE.npz` makes one."
    )


def _sha256(paths: list[Path]) -> str:
    digests = b""
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            digests += hashlib.file_digest(file, "sha256").digest()
    return hashlib.sha256(digests).hexdigest()


def _of_npz(path: Path) -> Source:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            headers = {name.removesuffix(".npy"): _header(archive, name) for name in names}
        check_room(sum(math.prod(shape) * dtype.itemsize for shape, dtype in headers.values()))
        if "format_version" in headers:
            ours = dataset.read(path)
            return Source(_of_ours(ours), _sha256([path]), ours.description)
        with np.load(path, allow_pickle=False) as stored:
            arrays = _Arrays(stored, headers)
            if arrays.among(_OBSERVATIONS) and arrays.among(_ACTIONS):
                is_divided = bool(arrays.among(("episode_starts", *_TERMINATIONS, *_OTHER_ENDS)))
                return Source(_of_steps(arrays), _sha256([path]), is_divided=is_divided)
            if headers.keys() >= set(_BASELINES):
                return Source(_of_baselines(arrays), _sha256([path]))
    except UsageError:
        raise
    except _UNREADABLE as error:
        raise UsageError(f"it is damaged, or not an .npz file: {error}.") from None
    raise UsageError(
        f"it holds {', '.join(headers) or 'no arrays'}. It must be a dataset of `jaxrl record`, or "
        "hold obs and actions with a row for each step, or obs and acs with one for each episode."
    )


def _header(archive: zipfile.ZipFile, name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
    formats = np.lib.format
    with archive.open(name) as file:
        is_old = formats.read_magic(file) == (1, 0)
        shape, _, dtype = (
            formats.read_array_header_1_0 if is_old else formats.read_array_header_2_0
        )(file)
    return shape, dtype


class _Arrays(NamedTuple):
    stored: Any
    headers: dict[str, Any]

    def among(self, names: tuple[str, ...]) -> list[str]:
        """Those that it has."""
        return [name for name in names if name in self.headers]

    def numbers(self, name: str) -> np.ndarray:
        shape, dtype = self.headers[name]
        if dtype.hasobject:
            raise UsageError(
                f"its {name} needs pickle, which can run any code. If you trust the file, open it "
                "with numpy.load(FILE, allow_pickle=True), join its episodes with "
                "numpy.concatenate, and numpy.savez them as plain obs, actions, rewards and "
                "episode_starts. docs/imitation.md has the code."
            )
        if dtype.kind not in "fiub" or not shape:
            images = " If those are paths of images, store the pixels." * (dtype.kind in "US")
            raise UsageError(
                f"its {name} is {dtype} of shape {shape}, not rows of numbers.{images}"
            )
        return np.asarray(self.stored[name])

    def of_one_length(self, *names: str) -> list[np.ndarray]:
        arrays = [self.numbers(name) for name in names]
        if len({len(x) for x in arrays}) > 1:
            found = ", ".join(f"{name} {len(x):,}" for name, x in zip(names, arrays, strict=True))
            raise UsageError(f"its arrays must have one length, and have: {found}.")
        return arrays


def _of_ours(stored: dataset.Dataset) -> list[Episode]:
    episodes, start, lengths = [], 0, stored.episode_lengths
    steps = {len(x) for x in jax.tree.leaves((stored.actions, stored.rewards, stored.terminated))}
    if steps != {lengths.sum()} or (lengths < 1).any():
        raise UsageError("its episode_lengths do not add up to its steps.")
    for number, length in enumerate(lengths.tolist()):
        obs = _rows(stored.observations, start + number, length + 1)
        action, reward = _rows((stored.actions, stored.rewards), start, length)
        start += length
        episodes.append(
            Episode(obs, action, float(reward.sum()), bool(stored.terminated[start - 1]))
        )
    return episodes


def _of_steps(arrays: _Arrays) -> list[Episode]:
    """Steps stand one after another, as in Stable-Baselines' files and in those saved by hand."""
    names = arrays.among(_OBSERVATIONS)[0], arrays.among(_ACTIONS)[0]
    others = arrays.among(("rewards", "episode_starts", *_TERMINATIONS, *_OTHER_ENDS))
    obs, action, *rest = arrays.of_one_length(*names, *others)
    columns = dict(zip(others, rest, strict=True))

    def flags(names: tuple[str, ...]) -> np.ndarray:
        found = [columns[name].reshape(len(obs)) != 0 for name in arrays.among(names)]
        return np.any([np.zeros(len(obs), bool), *found], 0)

    terminated, says_how = flags(_TERMINATIONS), bool(arrays.among(_TERMINATIONS))
    starts = flags(("episode_starts",))[1:] | (terminated | flags(_OTHER_ENDS))[:-1]
    steps = obs, action, columns.get("rewards", np.full(len(obs), math.nan)), terminated
    parts = zip(*(np.split(x, np.flatnonzero(starts) + 1) for x in steps), strict=True)
    return [
        Episode(x, y, float(reward.sum()), bool(ended[-1]) if says_how else None)
        for x, y, reward, ended in parts
        if len(x)
    ]


def _of_baselines(arrays: _Arrays) -> list[Episode]:
    """Arrays are `[episodes, steps, ...]`. Its own recorder writes `rets` and `lens`."""
    scored = arrays.among(("ep_rets", "rets", "rews"))[:1]
    obs, action, *rest = arrays.of_one_length(*_BASELINES, *scored, *arrays.among(("lens",)))
    scores, *lengths = rest if scored else (np.full(len(obs), math.nan), *rest)
    if min(obs.ndim, action.ndim) < 2 or obs.shape[1] != action.shape[1]:
        raise UsageError(
            f"its obs and acs have shapes {obs.shape} and {action.shape}, and must both start "
            "with episodes and steps."
        )
    ends = lengths[0].astype(int).reshape(len(obs)) if lengths else [None] * len(obs)
    if lengths and not ((lengths[0] >= 0) & (lengths[0] <= obs.shape[1])).all():
        raise UsageError(f"its lens must be from 0 to the {obs.shape[1]:,} steps that it stores.")
    parts = zip(obs, action, scores, ends, strict=True)
    return [Episode(x[:end], y[:end], float(z.sum()), None) for x, y, z, end in parts]


def _of_minari(folder: Path, most: int | None) -> list[Episode]:
    try:
        import minari
    except ImportError:
        raise UsageError(
            "a Minari dataset needs the extra minari: pip install '.[minari]'."
        ) from None
    try:
        if not json.loads((folder / "metadata.json").read_bytes()).keys() >= {
            "observation_space",
            "action_space",
        }:
            raise UsageError(
                "it does not store its spaces, and Minari would run the env's code that it names "
                "to find them. If you trust it, load it with Minari and save it again."
            )
        stored = minari.MinariDataset(folder)
        row = spaces.size_in_bytes(convert.observations(stored.observation_space, "flat"))
        count = min(most or len(stored), len(stored))
        check_room(
            row * stored.total_steps * count // max(len(stored), 1), " Set max_trajectories."
        )
        return [
            Episode(x.observations, x.actions, float(x.rewards.sum()), bool(x.terminations[-1]))
            for x in stored.iterate_episodes(range(count))
        ]
    except UsageError:
        raise
    except Exception as error:  # Minari has no error class of its own
        raise UsageError(f"Minari cannot read it: {type(error).__name__}: {error}") from error


def check_room(size: int, fix: str = " Record fewer episodes.") -> None:
    if size * _COPIES > (memory := xla.host_memory()):
        raise UsageError(
            f"it takes {size / 1e9:,.1f} GB, and {_COPIES} times that while it is loaded, but "
            f"there are {memory / 1e9:,.1f} GB of memory.{fix}"
        )


def _rows(tree: PyTree, start: int, length: int) -> PyTree:
    return jax.tree.map(lambda x: x[start : start + length], tree)
