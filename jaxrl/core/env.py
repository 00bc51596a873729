"""The protocols that the collectors require of envs."""

from collections.abc import Callable
from typing import Any, Literal, Protocol, runtime_checkable

from jax import Array

from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.spaces.env_spec import EnvSpec

EnvLoop = Literal["compiled", "stepwise"]


# From batches of achieved and desired goals to their rewards and, if the env says, terminations.
GoalReward = Callable[[PyTree, PyTree], tuple[Array, Array | None]]


@runtime_checkable
class DeviceEnv(Protocol):
    """One env as pure functions. Its state holds its own key."""

    spec: EnvSpec
    info_keys: tuple[str, ...]
    goal_reward: GoalReward | None
    size: None  # it runs any number of times
    can_fail: bool

    def draw(self, obs: Any) -> Any:
        """An RGB picture of one observation, in NumPy."""

    def reset(self, key: Array) -> tuple[PyTree, TimeStep]: ...

    def step(
        self, state: PyTree, previous: TimeStep, action: PyTree
    ) -> tuple[PyTree, TimeStep]: ...


class RunningEnvs(Protocol):
    """Envs outside JAX, in equal groups that step in the background."""

    first: list[TimeStep]  # each group's first rows

    def send(self, group: int, action: Any) -> None:
        """Starts a step of one group, and returns at once."""

    def recv(self, group: int) -> TimeStep:
        """Waits for that step."""

    def close(self) -> None: ...


class TracedEnvs(Protocol):
    """`RunningEnvs` for use inside a compiled program. Their `traced()` gives these.

    Calls happen in the order in which they pass the token on. `games` is an array that holds a
    group's `episode_last`, `score`, `length` and `info` exactly, which a row's float32s do not.
    """

    token: Any
    game_shapes: Any

    def send(self, group: int, token: Array, action: PyTree) -> Array:
        """Starts a step of one group. No action can harm the envs."""

    def recv(
        self, group: int, token: Array, previous: TimeStep, games: Array
    ) -> tuple[Array, TimeStep, Array]:
        """Waits for that step, and returns the token, the next rows and their `games`."""

    def games(self, step: TimeStep) -> Any:
        """The `games` of rows that `RunningEnvs` gave."""

    def read(self, games: Any) -> tuple[Any, ...]:
        """The four fields of `games`, in NumPy, behind any leading axes."""


class HostEnv(Protocol):
    """A kind of env that steps outside JAX."""

    @property
    def spec(self) -> EnvSpec: ...

    @property
    def groups(self) -> int: ...

    @property
    def env_loop(self) -> EnvLoop | None:
        """The loop that must step it. With None, either may."""

    @property
    def info_keys(self) -> tuple[str, ...]: ...

    @property
    def size(self) -> int | None:
        """How many envs it is, if that is not for jaxrl to choose."""

    @property
    def can_fail(self) -> bool: ...

    @property
    def goal_reward(self) -> GoalReward | None: ...

    def filmed(self, camera: Callable[[Any], None]) -> "HostEnv":
        """The same envs, which give `camera` an RGB picture of the first of them at every row."""

    def start(self, keys: Any) -> RunningEnvs:
        """Builds and resets an env for each key. `keys` is key data, `[groups, envs, 2]`."""


def info_columns(env: DeviceEnv | HostEnv, prefix: str = "info_") -> list[str]:
    """What the logs call the entries of its rows' `info`."""
    return [prefix + key for key in env.info_keys] + [f"return_{x}" for x in env.spec.players]
