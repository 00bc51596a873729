"""Which env a run uses, and the settings that every back end reads."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxrl import spaces
from jaxrl.config import conditions
from jaxrl.config.fields import Condition, setting
from jaxrl.config.parsers import sizes
from jaxrl.config.tables import merged
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.env import EnvLoop
from jaxrl.envs.workers import wrappers
from jaxrl.errors import UsageError, suggest

Backend = Literal["gymnax", "envpool", "gymnasium"]

# Settings that mean nothing to another env than the one that they were written for.
OF_ONE_ENV = ("backend", "env_kwargs", "wrapper", "eval_env_kwargs", "log_info", "atari_protocol")
STACKS_ITSELF = ("atari", "vizdoom")  # the families whose envs stack their own frames
HOST = Condition("an envpool or Gymnasium env", lambda s: s["backend"] != "gymnax")
_GYMNASIUM = Condition("a Gymnasium env", lambda s: s["backend"] == "gymnasium")
_WORKERS = Condition("workers above 0", lambda s: s["backend"] == "gymnasium" and s["workers"] > 0)
_IMAGES = Condition("images", lambda s: bool(spaces.images(s["spec"].steps.raw)))


@dataclass(frozen=True)
class EnvId:
    """An env that a back end has. An old Atari id also fixes the chance of a sticky action."""

    backend: str
    id: str
    family: str
    sticky: float | None = None
    source: ObjectRef | None = field(
        default=None, compare=False
    )  # if the id is not all that it needs
    remark: str = field(default="", compare=False)  # for the first lines of a run

    def __str__(self) -> str:
        sticky = "" if self.sticky is None else f", sticky actions {self.sticky}"
        return f"{self.id} ({self.backend}{sticky})"


def _sides(given: Any) -> tuple[int, ...]:
    try:
        if 1 <= len(found := sizes(given)) <= 2 and max(found) <= 4096:
            return (found * 2)[:2]
    except ValueError:
        pass
    raise ValueError("a height and a width of at most 4096, such as 84x84")


@dataclass(frozen=True)
class ViewSettings:
    """What the agent gets of an env's observations, and how its actions are bounded."""

    title = "Observations and actions"
    frame_stack: int | None = setting(
        None,
        "frames in one observation. Default: 4 on Atari and ViZDoom, else 1",
        ge=1,
        le=256,
        shapes_policy=True,
    )
    resize: tuple[int, ...] | None = setting(
        None,
        "the height and width to which images are resized",
        parser=_sides,
        metavar="SIDE",
        needs=_IMAGES,
        shapes_policy=True,
    )
    greyscale: bool = setting(False, "turn RGB images grey", needs=_IMAGES, shapes_policy=True)
    image_layout: Literal["hw", "hwc", "chw", "shwc", "schw", "flat"] | None = setting(
        None,
        "the axes of images, with s for a stack; flat says that they are no images. Default: told "
        "from their shapes",
        needs=Condition(
            "observations with two or more axes",
            lambda s: any(len(x.shape) > 1 for x in spaces.boxes(s["spec"].steps.raw)),
        ),
        shapes_policy=True,
    )
    critic_keys: tuple[str, ...] = setting(
        (),
        "parts of a Dict or Tuple observation that only the critic sees, such as state or arm.pose",
        metavar="KEY",
        shapes_policy=True,
    )
    action_mask: bool | None = setting(
        None,
        "obey the action_mask in the observation, action_masks(), or else the one in the info. "
        "Default: the first two, where there",
        needs=Condition("discrete actions", lambda s: spaces.choices(s["spec"].action) > 0),
        shapes_policy=True,
    )
    action_bound: Literal["clip", "tanh"] = setting(
        "clip",
        "what keeps continuous actions inside their bounds",
        needs=conditions.CONTINUOUS,
        shapes_policy=True,
    )
    rescale: bool = setting(
        False,
        "scale continuous actions, wide integer Box actions and images by their declared bounds",
        shapes_policy=True,
    )
    action_repeat: int = setting(
        1,
        "env steps for each action, which count as one step",
        ge=1,
        le=1024,
        needs=_GYMNASIUM,
        shapes_policy=True,
    )

    def frames(self, env: EnvId) -> int:
        return self.frame_stack or (4 if env.family in STACKS_ITSELF else 1)


@dataclass(frozen=True)
class EnvSettings:
    """How the envs are built and stepped."""

    title = "Env"
    view: ViewSettings = field(default_factory=ViewSettings)
    backend: Backend | None = setting(
        None, "where to look the id up. Default: your own ids, then gymnax, envpool and Gymnasium"
    )
    env_kwargs: dict[str, Any] = setting(
        {}, "the env's own options, as name=value or table.name=value"
    )
    wrapper: tuple[Any, ...] = setting(
        (),
        "Gymnasium wrappers, innermost first: Name, file.py:Name or 'module:Name(size=3)'",
        parser=wrappers.read,
        metavar="NAME",
        needs=_GYMNASIUM,
    )
    num_envs: int = setting(16, "envs that step side by side", ge=1, le=2**24)
    workers: int = setting(
        0,
        "processes that share those envs; with 0, they step in the main one",
        ge=0,
        le=4096,
        needs=_GYMNASIUM,
    )
    worker_restarts: int = setting(
        3, "how often each worker starts again after a failure", ge=0, needs=_WORKERS
    )
    step_timeout: float | None = setting(
        60.0, "seconds after which a worker's step has failed, or none", gt=0, needs=_WORKERS
    )
    env_groups: int | None = setting(
        None,
        "one group steps while another's actions are computed. Default: 2 for envpool on an "
        "accelerator from 32 envs up, else 1",
        ge=1,
        needs=HOST,
    )
    env_threads: int | None = setting(
        None,
        "threads per group; changes no result. Default: one per core, less an eighth with "
        "several groups",
        ge=1,
        le=1024,
        needs=Condition("an envpool env", lambda s: s["backend"] == "envpool"),
    )
    env_loop: EnvLoop | None = setting(
        None,
        "run a whole rollout as one compiled program, or step the envs from Python; changes no "
        "result. Default: compiled for training on envpool with one CPU device, else stepwise",
        needs=HOST,
    )
    time_limit: int | None = setting(
        None,
        "steps after which an episode is cut short, in place of the env's registered limit",
        ge=1,
        le=2**30,
    )
    atari_protocol: bool | None = setting(
        None,
        "preprocess Gymnasium's Atari games as envpool does. Default: unless a wrapper or an "
        "option needs the raw game",
        needs=Condition(
            "an Atari game on Gymnasium",
            lambda s: (
                s["backend"] == "gymnasium"
                and (s["family"] == "atari" or s["atari_protocol"] is False)
            ),
        ),
    )
    clip_rewards: bool = setting(
        False,
        "learn from rewards clipped to [-1, 1]; scores stay raw",
        needs=Condition("an algorithm that learns from rewards", lambda s: "expert" not in s),
    )
    episodic_life: bool = setting(
        False,
        "a lost life ends the learner's episode; scores stay whole games",
        needs=Condition("an Atari game", lambda s: s["family"] == "atari"),
    )
    episode_end: Literal["all", "any"] = setting(
        "all", "an episode ends when all players are done, or any one", needs=conditions.TEAM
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
            workers=self.workers_for(num_envs),
            env_kwargs=merged(self.env_kwargs, env_kwargs),
            env_groups=None,
            clip_rewards=False,
        )

    def workers_for(self, num_envs: int) -> int:
        """As many as keep the number of envs in each."""
        return min(num_envs, -(-num_envs * self.workers // self.num_envs))

    def groups(self, usual: int = 1) -> int:
        groups = self.env_groups or usual
        if self.num_envs % groups:
            raise UsageError(
                f"num_envs = {self.num_envs} does not divide into env_groups = {groups} equal "
                "groups. Make num_envs a multiple of env_groups."
            )
        return groups

    def loop(self, obstacle: str | None) -> EnvLoop | None:
        """The loop that must run, if any. `obstacle` is why the compiled one cannot."""
        if obstacle and self.env_loop == "compiled":
            raise UsageError(
                f"env_loop = 'compiled' cannot run here: {obstacle}. Leave env_loop out, or use "
                "stepwise."
            )
        return "stepwise" if obstacle else self.env_loop


def check_info(asked: Collection[str], offered: Collection[str]) -> None:
    """`offered` are the keys of an env's info that hold one number."""
    for key in asked:
        if key not in offered:
            raise UsageError(
                f"log_info: the env's info has no number under {key!r}.{suggest(key, offered)} "
                f"It has: {', '.join(sorted(offered)) or 'none'}."
            )
