"""`config.toml`: an algorithm, an env and settings by their flat names."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from jaxrl.errors import UsageError
from jaxrl.runs.files import check_version
from jaxrl.settings import Values

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Config:
    algo: str
    env: str
    settings: Values

    def to_toml(self) -> str:
        """TOML has no null, so a setting that is off is written as "none"."""
        settings = {name: _storable(value) for name, value in self.settings.items()}
        if sweep := settings.get("sweep"):
            settings["sweep"] = {
                name: values if "." in name else list(map(_storable, values))
                for name, values in sweep.items()
            }
        head = {"format_version": FORMAT_VERSION, "algo": self.algo, "env": self.env}
        try:
            text = tomli_w.dumps({**head, **settings})
        except TypeError as error:
            options = settings["env_kwargs"] | {n: x for n, x in (sweep or {}).items() if "." in n}
            raise UsageError(
                f"env_kwargs = {options} cannot be stored in config.toml: {error}. "
                "Give numbers, text, booleans, and lists or tables of them."
            ) from None
        # A line that someone adds at the end would fall into an empty table.
        return re.sub(r"\n\[(\w+)\]\n\Z", r"\1 = {}\n", text)


def _storable(value: Any) -> Any:
    if isinstance(value, range):
        return f"{value.start}:{value.stop}"
    return "none" if value is None else value


def read(path: Path) -> Config:
    return parse(read_text(path), path)


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def parse(text: str, path: Path) -> Config:
    try:
        stored: dict[str, Any] = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    check_version(path, stored.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    for name, example in (("algo", "ppo"), ("env", "CartPole-v1")):
        if not isinstance(stored.get(name), str):
            raise UsageError(f'{path} names no {name}. Add a line such as {name} = "{example}".')
    return Config(stored.pop("algo"), stored.pop("env"), stored)
