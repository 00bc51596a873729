"""Says which extra to install when a feature lacks its packages."""

from importlib import util

from jaxrl.errors import UsageError


def install_command(extra: str) -> str:
    """Returns the words that tell a user how to install an extra."""
    return f"pip install '.[{extra}]' in jaxrl's folder"


def require(extra: str, feature: str, *packages: str) -> None:
    """Raises a `UsageError` unless the packages of an extra are installed. It imports nothing."""
    if not all(map(util.find_spec, packages)):
        raise UsageError(f"{feature} needs the extra {extra}: {install_command(extra)}.")
