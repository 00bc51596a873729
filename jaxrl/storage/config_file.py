"""`config.toml`: an algorithm, an env and settings by their flat names."""

from dataclasses import dataclass
from typing import Any

import tomli_w

from jaxrl.config import literals
from jaxrl.config.tables import Values
from jaxrl.config.user_code import ObjectRef

FORMAT_VERSION = 3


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
                name: list(map(literals.stored if "." in name else _storable, values))
                for name, values in sweep.items()
            }
        head = {"format_version": FORMAT_VERSION, "algo": self.algo, "env": self.env}
        tables = {name: x for name, x in settings.items() if isinstance(x, dict)}
        text = tomli_w.dumps(head | {n: x for n, x in settings.items() if n not in tables})
        # Inline, or a line that someone adds at the end would fall into an empty table.
        text += "".join(f"{name} = {{}}\n" for name, table in tables.items() if not table)
        for name, table in tables.items():
            text += f"\n{tomli_w.dumps({name: literals.stored(table)})}" if table else ""
        return text


def to_json(values: Values) -> Values:
    """Settings as a policy's description holds them."""

    def one(value: Any) -> Any:
        if isinstance(value, dict):
            return literals.stored(value)
        return None if value is None else _storable(value)

    return {name: one(value) for name, value in values.items()}


def _storable(value: Any) -> Any:
    if isinstance(value, range):
        return f"{value.start}:{value.stop}"
    if isinstance(value, tuple):
        return [x if isinstance(x, int | str) else str(x) for x in value]
    return "none" if value is None else str(value) if isinstance(value, ObjectRef) else value
