"""The result of `jaxrl.train` and `jaxrl.resume`."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxrl.policy.policy import Policy


@dataclass(frozen=True)
class Run:
    """A finished run. It is path-like, so it can be passed wherever a run's folder is expected.

    Attributes:
        path: The run's folder.
        summary: The run's results, as in the folder's `summary.json`.
        policy: The final policy. For a population, it is that of the best member among those with
            the best settings.
    """

    path: Path
    summary: dict[str, Any] = field(repr=False)
    policy: Policy

    def __fspath__(self) -> str:
        return os.fspath(self.path)
