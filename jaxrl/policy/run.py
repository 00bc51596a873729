"""What a finished run hands back."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxrl.policy.policy import Policy


@dataclass(frozen=True)
class Run:
    """A finished run. It can stand wherever the path of its folder can.

    Of a population, `policy` is the best member of the best settings.
    """

    path: Path
    summary: dict[str, Any] = field(repr=False)
    policy: Policy

    def __fspath__(self) -> str:
        return os.fspath(self.path)
