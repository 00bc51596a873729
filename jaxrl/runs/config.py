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
        settings = {name: "none" if x is None else x for name, x in self.settings.items()}
        head = {"format_version": FORMAT_VERSION, "algo": self.algo, "env": self.env}
        try:
            text = tomli_w.dumps({**head, **settings})
        except TypeError as error:
            raise UsageError(
                f"env_kwargs = {settings['env_kwargs']} cannot be stored in config.toml: {error}. "
                "Give numbers, text, booleans, and lists or tables of them."
            ) from None
        # A line that someone adds at the end would fall into an empty table.
        return re.sub(r"\n\[(\w+)\]\n\Z", r"\1 = {}\n", text)


def read(path: Path) -> Config:
    try:
        stored: dict[str, Any] = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    check_version(path, stored.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    for name, example in (("algo", "ppo"), ("env", "CartPole-v1")):
        if not isinstance(stored.get(name), str):
            raise UsageError(f'{path} names no {name}. Add a line such as {name} = "{example}".')
    return Config(stored.pop("algo"), stored.pop("env"), stored)
