"""`config.toml`: an algorithm, an env and settings by their flat names."""

from dataclasses import dataclass
from typing import Any

import tomli_w

from jaxrl.errors import UsageError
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
        tables = {name: x for name, x in settings.items() if isinstance(x, dict)}
        text = tomli_w.dumps(head | {n: x for n, x in settings.items() if n not in tables})
        # Inline, or a line that someone adds at the end would fall into an empty table.
        text += "".join(f"{name} = {{}}\n" for name, table in tables.items() if not table)
        for name, table in tables.items():
            try:
                text += f"\n{tomli_w.dumps({name: table})}" if table else ""
            except TypeError as error:
                raise UsageError(
                    f"{name} = {table} cannot be stored in config.toml: {error}. "
                    "Give numbers, text, booleans, and lists or tables of them."
                ) from None
        return text


def _storable(value: Any) -> Any:
    if isinstance(value, range):
        return f"{value.start}:{value.stop}"
    if isinstance(value, tuple):
        return [x if isinstance(x, int | str) else str(x) for x in value]
    return "none" if value is None else value
