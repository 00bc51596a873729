"""What ViZDoom needs before it starts several games from several threads."""

import os
import subprocess
from pathlib import Path

from jaxrl.errors import UsageError


def prepare() -> None:
    # Games that start together race to make this folder, and the loser exits.
    folder = Path("_vizdoom").absolute()
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise UsageError(f"ViZDoom needs the folder {folder}: {error.strerror}.") from error
    # OpenBLAS stops its threads before a fork, and deadlocks if two forks do so at once. This lone
    # one leaves none to stop. Without `group`, it would be a vfork, which OpenBLAS does not see.
    subprocess.run(["true"], group=os.getgid(), check=True)
