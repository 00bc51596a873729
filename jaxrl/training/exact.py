"""`exact_resume`: envs that cannot be saved are brought back by taking their actions again."""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl import spaces
from jaxrl.errors import UsageError
from jaxrl.runs.logs import Logs
from jaxrl.spaces import Discrete, Space
from jaxrl.training.cohort import Cohort
from jaxrl.training.console import Console
from jaxrl.training.hosts import Hosts

_OTHERWISE = "Resume with --no-exact-resume, and the envs start new episodes."
_BLOCK = 2**24


class ActionLog:
    """`actions/N.bin` for each cohort. Every process must make the same calls."""

    def __init__(self, cohorts: Sequence[Cohort], hosts: Hosts) -> None:
        self._cohorts, self._hosts = list(cohorts), hosts
        self._checksums = [0] * len(cohorts)

    def open(self, logs: Logs) -> None:
        for index in range(len(self._cohorts)):
            logs.start(_name(index), text=False)

    def extend(self, cohort: Cohort, logs: Logs | None) -> None:
        index, taken = self._cohorts.index(cohort), cohort.taken_actions()
        if logs:
            rows = np.zeros((len(taken), *_shape(cohort)), _stored_dtype(cohort))
            for own, actions in zip(rows, taken, strict=True):
                for number, part in enumerate(jax.tree.leaves(actions)):
                    own[str(number)] = part
            content = rows.tobytes()
            logs.append(_name(index), content)
            self._checksums[index] = zlib.crc32(content, self._checksums[index])

    def record(self) -> list[dict[str, Any]]:
        """What a checkpoint keeps, to check a replay against."""
        pairs = zip(self._checksums, self._cohorts, strict=True)
        return [{"actions": checksum, "observations": self._seen(c)} for checksum, c in pairs]

    def replay(self, folder: Path, record: list[dict[str, Any]] | None, console: Console) -> None:
        if record is None:
            raise UsageError(
                f"exact_resume is on, but {folder} has logged no actions. {_OTHERWISE}"
            )
        self._checksums = [entry["actions"] for entry in record]
        for index, cohort in enumerate(self._cohorts):
            if not cohort.alive.any():
                continue
            with self._hosts.together():
                logged = self._read(folder / _name(index), index) if self._hosts.first else None
            space = cohort.plan.env.spec.action
            like = spaces.zeros(space, np, *_shape(cohort))
            for iteration in range(cohort.iteration):
                console.now_and_then(
                    f"replaying step {iteration * cohort.plan.batch:,} of {cohort.step:,}"
                )
                actions = None if logged is None else _unpacked(logged[iteration], space)
                cohort.replay(self._hosts.broadcast(actions, like), iteration)
            if self._seen(cohort) != record[index]["observations"]:
                raise UsageError(
                    "the envs did not repeat their observations for the same actions. Use the "
                    "version of the env's package that the run's summary names; a Python env must "
                    f"depend on its seed alone, and never have failed. Or else: {_OTHERWISE}"
                )

    def _seen(self, cohort: Cohort) -> int:
        by_member = np.array(self._hosts.exchange(cohort.digests().tolist()), "<u8").sum(0)
        return zlib.crc32(by_member.tobytes())

    def _read(self, file: Path, index: int) -> np.ndarray:
        cohort = self._cohorts[index]
        shape, dtype = (cohort.iteration, *_shape(cohort)), _stored_dtype(cohort)
        size, checksum = math.prod(shape) * dtype.itemsize, 0
        if not file.is_file() or file.stat().st_size < size:
            raise UsageError(f"{file} is missing or cut short. {_OTHERWISE}")
        content = np.memmap(file, mode="r", shape=size) if size else np.zeros(0, np.uint8)
        for start in range(0, size, _BLOCK):
            checksum = zlib.crc32(content[start : start + _BLOCK].tobytes(), checksum)
        if checksum != self._checksums[index]:
            raise UsageError(f"{file} is damaged: it does not match its checksum. {_OTHERWISE}")
        return content.view(dtype).reshape(shape)


def _name(index: int) -> str:
    return f"actions/{index}.bin"


def _shape(cohort: Cohort) -> tuple[int, ...]:
    """That of one rollout's actions."""
    agent = cohort.plan.agent
    return len(cohort.numbers), agent.rollout_length, agent.job.num_envs, *agent.job.spec.team


def _stored_dtype(cohort: Cohort) -> np.dtype[Any]:
    """That of one action, with a field for each part."""
    fields = []
    for number, leaf in enumerate(spaces.leaves(cohort.plan.env.spec.action).values()):
        small = isinstance(leaf, Discrete) and leaf.n <= 256
        dtype = np.dtype("uint8" if small else leaf.dtype).newbyteorder("<")
        fields.append((str(number), dtype, leaf.shape))
    return np.dtype(fields)


def _unpacked(rows: np.ndarray, space: Space) -> Any:
    leaves = enumerate(spaces.leaves(space).values())
    return spaces.assemble(space, (np.array(rows[str(n)], leaf.dtype) for n, leaf in leaves))
