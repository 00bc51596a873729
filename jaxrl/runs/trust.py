"""Code that a stored run names runs only if the user allows it, or names it again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxrl.errors import UsageError
from jaxrl.imports import Code
from jaxrl.settings import Values

MODULES = ("encoder", "network")
OF_ENV = ("env", "env_kwargs", "wrapper")
ALLOW = "Allow it with --trust (trust=True)"


@dataclass(frozen=True)
class Trusted:
    """What a policy needs beside its description, as the user gave it in this process."""

    modules: tuple[Code, ...] = ()  # loaded
    env: Values = field(default_factory=dict, compare=False)  # the values of OF_ENV


def named(value: Any) -> Iterator[Code]:
    """The code in a setting's value."""
    for part in value if isinstance(value, tuple | list) else [value]:
        if isinstance(code := getattr(part, "code", part), Code):
            yield code


def check(owner: str, values: Mapping[str, Any]) -> None:
    """Refuses if these settings, which come from a file, name any code."""
    found = {name: [x.name for x in named(value) if x.is_code] for name, value in values.items()}
    if found := {name: texts for name, texts in sorted(found.items()) if texts}:
        code = ", ".join(text for texts in found.values() for text in texts)
        flags = " and ".join(f"--{name}" for name in found)
        spare = ", or go without it with --callbacks none" if "callbacks" in found else ""
        raise UsageError(
            f"{owner} names code to run: {code}. {ALLOW}, "
            f"{'' if spare else 'or '}name it again with {flags}{spare}."
        )


def modules(
    owner: str, stored: Values, given: Values, trust: bool, known: Trusted
) -> tuple[Code, ...]:
    """The loaded modules of a policy whose settings are `stored`, under their stored names."""
    found = []
    for name in MODULES:
        code, again = stored.get(name), given.get(name)
        if again and not (isinstance(code, Code) and isinstance(again, Code)):
            raise UsageError(f"{name} would have no effect: it stands for a policy's own module.")
        if isinstance(code, Code):
            again = again or next((x for x in known.modules if x.name == code.name), None)
            if not again and not trust:
                check(owner, {name: code})
            if not again and code.is_lost:
                raise UsageError(
                    f"the {name} {code.short_name} was given in Python, and not stored. Give it "
                    f"again as {name}."
                )
            found.append(Code(code.name, (again or code).load()))
    return tuple(found)
