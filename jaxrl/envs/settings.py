"""Which env a run uses, and the settings that every back end reads."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from jaxrl.errors import UsageError, suggest
from jaxrl.settings import Needs, setting

# Settings that mean nothing to another env than the one that they were written for.
OF_ONE_ENV = ("backend", "env_kwargs", "eval_env_kwargs", "log_info")
_ATARI = Needs("an Atari game", lambda s: s["family"] == "atari")
_HOST = Needs("an envpool env", lambda s: s["backend"] == "envpool")


@dataclass(frozen=True)
class EnvId:
    """An env that a back end has. An old Atari id also fixes the chance of a sticky action."""

    backend: str
    id: str
    family: str
    sticky: float | None = None

    def __str__(self) -> str:
        sticky = "" if self.sticky is None else f", sticky actions {self.sticky}"
        return f"{self.id} ({self.backend}{sticky})"


@dataclass(frozen=True)
class EnvSettings:
    """How the envs are built and stepped."""

    title = "Env"
    backend: Literal["gymnax", "envpool"] | None = setting(
        None, "where to look the id up. Default: gymnax, then envpool"
    )
    env_kwargs: dict[str, Any] = setting({}, "the env's own options, as name=value")
    num_envs: int = setting(16, "envs that step side by side", least=1, most=2**24)
    env_groups: int | None = setting(
        None,
        "one group steps while another's actions are computed. Default: 2 on an accelerator from "
        "32 envs up, else 1",
        least=1,
        needs=_HOST,
    )
    env_threads: int | None = setting(
        None,
        "threads per group; changes no result. Default: one per core",
        least=1,
        most=1024,
        needs=_HOST,
    )
    frame_stack: int = setting(
        4, "frames in one observation", least=1, most=256, needs=_ATARI, shapes_policy=True
    )
    clip_rewards: bool = setting(False, "learn from rewards clipped to [-1, 1]; scores stay raw")
    episodic_life: bool = setting(
        False, "a lost life ends the learner's episode; scores stay whole games", needs=_ATARI
    )
    log_info: tuple[str, ...] = setting(
        (),
        "keys of the env's info, such as is_success, to log at the end of each game",
        metavar="KEY",
    )

    def for_playing(self, num_envs: int, env_kwargs: dict[str, Any]) -> "EnvSettings":
        """Envs like these for a policy that does not learn."""
        return dataclasses.replace(
            self,
            num_envs=num_envs,
            env_kwargs=self.env_kwargs | env_kwargs,
            env_groups=None,
            clip_rewards=False,
        )


def check_info(asked: Collection[str], offered: Collection[str]) -> None:
    """`offered` are the keys of an env's info that hold one number."""
    for key in asked:
        if key not in offered:
            raise UsageError(
                f"log_info: the env's info has no number under {key!r}.{suggest(key, offered)} "
                f"It has: {', '.join(sorted(offered)) or 'none'}."
            )
