"""Identifies the env of a run, and declares the settings that every suite reads."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxrl import spaces
from jaxrl.config import user_code
from jaxrl.config.fields import CONTINUOUS, TEAM, Condition, setting
from jaxrl.config.parsers import sizes, switch
from jaxrl.config.tables import merged
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.env import EnvLoop
from jaxrl.envs import params
from jaxrl.envs.workers import wrappers
from jaxrl.errors import UsageError, suggest
from jaxrl.spaces import ceil_div

# The name of a suite, or a suite that the user gave as code.
Backend = str | ObjectRef

STACKS_ITSELF = ("atari", "vizdoom")  # The families whose envs stack their own frames.
PRIVILEGED = "privileged_state"  # Playground's key for what a real robot could not sense.
HOST = Condition("a host env, such as envpool's or Gymnasium's", lambda s: not s["on_device"])
_GYMNASIUM = Condition("a Gymnasium env", lambda s: s["backend"] == "gymnasium")
_WORKERS = Condition("workers above 0", lambda s: s["backend"] == "gymnasium" and s["workers"] > 0)
_IMAGES = Condition("images", lambda s: bool(spaces.images(s["spec"].preprocessor.raw)))
_MAX_SIDE = 4096
_ON_DEVICE = ("jax", "gymnax")


@dataclass(frozen=True)
class EnvId:
    """Identifies an env that has been found, and not yet built.

    Attributes:
        backend: The suite that builds the env.
        id: The env's id in that suite.
        family: The group of similar envs to which it belongs, which selects the preset.
        sticky: The probability of a sticky action, if the id is an Atari id that fixes one.
        source: The env's code or registration, if the suite needs more than the id.
        notice: A sentence about the env for the first lines of a run, or "".
    """

    backend: Backend
    id: str
    family: str
    sticky: float | None = None
    source: ObjectRef | None = field(default=None, compare=False)
    notice: str = field(default="", compare=False)

    def __str__(self) -> str:
        sticky = "" if self.sticky is None else f", sticky actions {self.sticky}"
        return f"{self.id} ({self.backend_name}{sticky})"

    @property
    def backend_name(self) -> str:
        """The name of the suite, without the path of its file."""
        return ObjectRef.of(self.backend).short_name


def parse_backend(value: Any) -> Backend:
    """Reads the setting `backend`, and imports nothing. Names are checked when they are used."""
    if isinstance(value, str) and ":" not in value and value.strip():
        return value.strip().lower()
    code = ObjectRef.of(value)
    if hasattr(code.value, "make") or code.is_unresolved or user_code.is_reference(code.name):
        return code
    raise ValueError("the name of a suite such as gymnax, file.py:Name, or in Python an EnvSuite")


def _parse_randomizer(value: Any) -> bool | ObjectRef:
    """Reads a switch, or a function or a reference to one."""
    try:
        return switch(value)
    except ValueError:
        return user_code.read_callable(value, "true, false, or a function as file.py:name")


def _parse_sides(value: Any) -> tuple[int, ...]:
    """Reads a height and a width, or one number for both."""
    try:
        sides = sizes(value)
    except ValueError:
        sides = ()
    if not 1 <= len(sides) <= 2 or max(sides) > _MAX_SIDE:
        raise ValueError(f"a height and a width of at most {_MAX_SIDE}, such as 84x84")
    return sides[0], sides[-1]


@dataclass(frozen=True)
class PreprocessingSettings:
    """Says how observations are preprocessed, and how actions are masked, bounded and scaled."""

    title = "Observations and actions"
    frame_stack: int | None = setting(
        None,
        "the number of frames in one observation. Default: 4 on Atari and ViZDoom, else 1",
        ge=1,
        le=256,
        shapes_policy=True,
        stored_if_set=True,
    )
    resize: tuple[int, ...] | None = setting(
        None,
        "the height and width to which images are resized",
        parser=_parse_sides,
        metavar="SIDE",
        condition=_IMAGES,
        shapes_policy=True,
    )
    greyscale: bool = setting(False, "turn RGB images grey", condition=_IMAGES, shapes_policy=True)
    image_layout: Literal["hw", "hwc", "chw", "shwc", "schw", "flat"] | None = setting(
        None,
        "the order of an image's axes, where s is a stack of frames; flat treats the array as "
        "plain numbers. Default: inferred from the shape",
        condition=Condition(
            "observations with two or more axes",
            lambda s: any(len(x.shape) > 1 for x in spaces.boxes(s["spec"].preprocessor.raw)),
        ),
        shapes_policy=True,
    )
    critic_keys: tuple[str, ...] | None = setting(
        None,
        "parts of a Dict or Tuple observation that only the critic sees, such as state or "
        "arm.pose. With no keys, the actor sees all. "
        "Default: a robot's privileged state",
        metavar="KEY",
        shapes_policy=True,
        stored_if_set=True,
    )
    action_mask: bool | None = setting(
        None,
        "obey the env's action mask. Default: on, unless the env gives the mask only in its info",
        condition=Condition("discrete actions", lambda s: spaces.choices(s["spec"].action) > 0),
        shapes_policy=True,
        stored_if_set=True,
    )
    action_bound: Literal["clip", "tanh"] = setting(
        "clip",
        "how continuous actions are kept inside their bounds",
        condition=CONTINUOUS,
        shapes_policy=True,
    )
    rescale: bool = setting(
        False,
        "scale continuous actions, wide integer Box actions and images by their declared bounds",
        shapes_policy=True,
    )
    scaling_version: int = setting(
        2,
        "the version of the scaling that the run began with; see docs/formats.md",
        ge=1,
        le=2,
        shapes_policy=True,
        sweepable=False,
        stored_if_set=True,
        only_stored=True,
    )
    origins: str | None = setting(
        None,
        "what is subtracted from each part of the observation before it becomes float32, as JSON",
        env_specific=True,
        sweepable=False,
        stored_if_set=True,
        only_stored=True,
    )
    action_repeat: int = setting(
        1,
        "repeat each action for this many env steps, which count as one step",
        ge=1,
        le=1024,
        condition=_GYMNASIUM,
        shapes_policy=True,
    )

    def frames(self, env: EnvId) -> int:
        """Returns the number of frames in one observation of `env`."""
        return self.frame_stack or (4 if env.family in STACKS_ITSELF else 1)


@dataclass(frozen=True)
class EnvSettings:
    """Says how the envs are built and stepped."""

    title = "Env"
    view: PreprocessingSettings = field(default_factory=PreprocessingSettings)
    backend: Backend | None = setting(
        None,
        "the suite that has the env: gymnax, envpool, gymnasium, an installed one, playground, "
        "brax, craftax, jumanji, navix, jaxmarl, mjlab or file.py:Name. Default: ids that you have "
        "registered, and then those suites in that order",
        parser=parse_backend,
        metavar="SUITE",
        env_specific=True,
        sweepable=False,
    )
    env_kwargs: dict[str, Any] = setting(
        {},
        "the env's own options, as name=value or table.name=value",
        env_specific=True,
        sweepable=False,
    )
    env_params: dict[str, Any] = setting(
        {},
        "values for the env's parameters, as name=value. They are data, so a sweep over "
        "env_params.NAME compiles one program. Evaluation keeps them, whatever training varies",
        parser=params.parse_values,
        env_specific=True,
        sweepable=False,
        stored_if_set=True,
    )
    domain_randomization: bool | ObjectRef = setting(
        False,
        "draw the simulator's model anew for each training episode, by the robot's own randomiser "
        "or by yours, as FILE.py:NAME. Evaluation keeps the nominal model",
        parser=_parse_randomizer,
        metavar="FILE.py:NAME",
        condition=Condition("a Playground env", lambda s: s["backend"] == "playground"),
        env_specific=True,
        stored_if_set=True,
    )
    stagger_episodes: bool | None = setting(
        None,
        "cut each env's first training episode at a random step, so that the envs do not all end "
        "together. The cut episodes are left out of the logs. Default: on for PPO's robots",
        condition=Condition(
            "a JAX env with one player, or a torch env",
            lambda s: (
                (s["on_device"] and not s["spec"].players)
                or s["family"] == "torch_robots"
                or s["stagger_episodes"] is False
            ),
        ),
        stored_if_set=True,
    )
    reset_options: dict[str, Any] = setting(
        {},
        "what every reset of the env gets as its options, such as a start state, as name=value",
        condition=_GYMNASIUM,
        env_specific=True,
        sweepable=False,
        stored_if_set=True,
    )
    wrapper: tuple[Any, ...] = setting(
        (),
        "Gymnasium wrappers, innermost first: Name, file.py:Name or 'module:Name(size=3)'",
        parser=wrappers.parse,
        metavar="NAME",
        condition=_GYMNASIUM,
        env_specific=True,
        sweepable=False,
    )
    num_envs: int = setting(
        16, "the number of envs that step in parallel", ge=1, le=2**24, affects_memory=True
    )
    workers: int = setting(
        0,
        "the number of processes that step the envs; with 0, they step in the main process",
        ge=0,
        le=4096,
        condition=_GYMNASIUM,
    )
    worker_restarts: int = setting(
        3,
        "how many times each worker process is restarted after a failure",
        ge=0,
        condition=_WORKERS,
    )
    step_timeout: float | None = setting(
        60.0,
        "the seconds after which a worker's step counts as failed, or none to wait for ever",
        gt=0,
        condition=_WORKERS,
    )
    env_groups: int | None = setting(
        None,
        "split the envs into groups, so that one steps while another's actions are computed. "
        "Default: 2 for envpool on an accelerator from 32 envs up, else 1",
        ge=1,
        condition=HOST,
    )
    env_threads: int | None = setting(
        None,
        "the threads that step each group of envs; it changes no result. Default: one per core, "
        "less an eighth if there are several groups",
        ge=1,
        le=1024,
        condition=Condition("an envpool env", lambda s: s["backend"] == "envpool"),
    )
    env_loop: EnvLoop | None = setting(
        None,
        "run a whole rollout as one compiled program, or step the envs from Python; it changes no "
        "result. Default: the faster one, which the run finds by timing both",
        condition=HOST,
        stored_if_set=True,
    )
    time_limit: int | None = setting(
        None,
        "the steps after which an episode is truncated, in place of the env's own limit",
        ge=1,
        le=2**30,
        stored_if_set=True,
    )
    atari_protocol: bool | None = setting(
        None,
        "preprocess Gymnasium's Atari games as envpool does. Default: on, unless a wrapper or an "
        "option needs the raw game",
        condition=Condition(
            "an Atari game on Gymnasium",
            lambda s: (
                s["backend"] == "gymnasium"
                and (s["family"] == "atari" or s["atari_protocol"] is False)
            ),
        ),
        env_specific=True,
        stored_if_set=True,
    )
    clip_rewards: bool = setting(
        False,
        "learn from rewards clipped to [-1, 1]; the logged returns stay raw",
        condition=Condition("an algorithm that learns from rewards", lambda s: "expert" not in s),
    )
    episodic_life: bool = setting(
        False,
        "treat each lost life as terminal when learning; the logged returns cover all lives",
        condition=Condition("an Atari game", lambda s: s["family"] == "atari"),
    )
    episode_end: Literal["all", "any"] = setting(
        "all",
        "whether an episode ends when all players are done, or when any one is",
        condition=TEAM,
    )
    log_info: tuple[str, ...] = setting(
        (),
        "keys of the env's info, such as is_success, to log at the end of each episode",
        metavar="KEY",
        env_specific=True,
        sweepable=False,
        stored_if_set=True,
    )

    def for_evaluation(
        self, num_envs: int, env_kwargs: dict[str, Any], reset_options: dict[str, Any]
    ) -> "EnvSettings":
        """Returns the settings of `num_envs` evaluation envs, with both tables laid over these."""
        return dataclasses.replace(
            self,
            num_envs=num_envs,
            workers=self.workers_for(num_envs),
            env_kwargs=merged(self.env_kwargs, env_kwargs),
            reset_options=merged(self.reset_options, reset_options),
            env_groups=None,
            clip_rewards=False,
            domain_randomization=False,
            stagger_episodes=False,
        )

    def may_open_once(self, env: EnvId) -> bool:
        """Returns whether `env` may be a robot or a game that allows no second instance.

        That holds for an env of the user's own, outside JAX, of which they train only one.
        """
        return self.num_envs == 1 and env.family == "custom" and env.backend not in _ON_DEVICE

    def workers_for(self, num_envs: int) -> int:
        """Returns the number of workers for `num_envs` envs that keeps the envs per worker."""
        return min(num_envs, ceil_div(num_envs * self.workers, self.num_envs))

    def groups(self, default: int = 1) -> int:
        """Returns the number of env groups, after checking that it divides `num_envs`."""
        groups = self.env_groups or default
        if self.num_envs % groups:
            raise UsageError(
                f"num_envs = {self.num_envs} does not divide into env_groups = {groups} equal "
                "groups. Make num_envs a multiple of env_groups."
            )
        return groups

    def loop(self, obstacle: str | None) -> EnvLoop | None:
        """Returns the env loop that must run, or None if either may.

        Args:
            obstacle: The reason why the compiled loop cannot run, or None if it can.
        """
        if obstacle and self.env_loop == "compiled":
            raise UsageError(
                f"env_loop = 'compiled' cannot run here: {obstacle}. Leave env_loop out, or use "
                "stepwise."
            )
        return "stepwise" if obstacle else self.env_loop


def check_info(logged_keys: Collection[str], offered: Collection[str]) -> None:
    """Checks the keys of `log_info` against those under which the env's info holds a scalar."""
    for key in logged_keys:
        if key not in offered:
            raise UsageError(
                f"log_info: the env's info has no number under {key!r}.{suggest(key, offered)} "
                f"It has: {', '.join(sorted(offered)) or 'none'}."
            )
