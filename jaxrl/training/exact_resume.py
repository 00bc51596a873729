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
from jaxrl.loggers.console import Console
from jaxrl.loggers.logs import Logs
from jaxrl.runtime.multihost import ProcessGroup
from jaxrl.spaces import Discrete, Space
from jaxrl.training.member_group import MemberGroup

_OTHERWISE = "Resume with --no-exact-resume, and the envs start new episodes."
_BLOCK = 2**24


class ActionLog:
    """`actions/N.bin` for each cohort. Every process must make the same calls."""

    def __init__(self, groups: Sequence[MemberGroup], process_group: ProcessGroup) -> None:
        self._groups, self._process_group = list(groups), process_group
        self._checksums = [0] * len(groups)

    def open(self, logs: Logs) -> None:
        for index in range(len(self._groups)):
            logs.start(_name(index), text=False)

    def extend(self, group: MemberGroup, logs: Logs | None) -> None:
        index, taken = self._groups.index(group), group.taken_actions()
        if logs:
            rows = np.zeros((len(taken), *_shape(group)), _stored_dtype(group))
            for own, actions in zip(rows, taken, strict=True):
                for number, part in enumerate(jax.tree.leaves(actions)):
                    own[str(number)] = part
            content = rows.tobytes()
            logs.append(_name(index), content)
            self._checksums[index] = zlib.crc32(content, self._checksums[index])

    def record(self) -> list[dict[str, Any]]:
        """What a checkpoint keeps, to check a replay against."""
        pairs = zip(self._checksums, self._groups, strict=True)
        return [{"actions": checksum, "observations": self._seen(c)} for checksum, c in pairs]

    def replay(self, folder: Path, record: list[dict[str, Any]] | None, console: Console) -> None:
        if record is None:
            raise UsageError(
                f"exact_resume is on, but {folder} has logged no actions. {_OTHERWISE}"
            )
        self._checksums = [entry["actions"] for entry in record]
        for index, group in enumerate(self._groups):
            if not group.alive.any():
                continue
            with self._process_group.barrier():
                logged = (
                    self._read(folder / _name(index), index)
                    if self._process_group.is_primary
                    else None
                )
            space = group.experiment.env.spec.action
            like = spaces.zeros(space, np, *_shape(group))
            for iteration in range(group.iteration):
                console.now_and_then(
                    f"replaying step {iteration * group.experiment.steps_per_iteration:,} of {group.step:,}"
                )
                actions = None if logged is None else _unpacked(logged[iteration], space)
                group.replay(self._process_group.broadcast(actions, like), iteration)
            if self._seen(group) != record[index]["observations"]:
                raise UsageError(
                    "the envs did not repeat their observations for the same actions. Use the "
                    "version of the env's package that the run's summary names; a Python env must "
                    f"depend on its seed alone, and never have failed. Or else: {_OTHERWISE}"
                )

    def _seen(self, group: MemberGroup) -> int:
        by_member = np.array(self._process_group.all_gather(group.digests().tolist()), "<u8").sum(0)
        return zlib.crc32(by_member.tobytes())

    def _read(self, file: Path, index: int) -> np.ndarray:
        group = self._groups[index]
        shape, dtype = (group.iteration, *_shape(group)), _stored_dtype(group)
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


def _shape(group: MemberGroup) -> tuple[int, ...]:
    """That of one rollout's actions."""
    algorithm = group.experiment.algorithm
    return (
        len(group.numbers),
        algorithm.rollout_length,
        algorithm.context.num_envs,
        *algorithm.context.spec.agent_shape,
    )


def _stored_dtype(group: MemberGroup) -> np.dtype[Any]:
    """That of one action, with a field for each part."""
    fields = []
    for number, leaf in enumerate(spaces.leaves(group.experiment.env.spec.action).values()):
        small = isinstance(leaf, Discrete) and leaf.n <= 256
        dtype = np.dtype("uint8" if small else leaf.dtype).newbyteorder("<")
        fields.append((str(number), dtype, leaf.shape))
    return np.dtype(fields)


def _unpacked(rows: np.ndarray, space: Space) -> Any:
    leaves = enumerate(spaces.leaves(space).values())
    return spaces.assemble(space, (np.array(rows[str(n)], leaf.dtype) for n, leaf in leaves))
