"""The data that envs, collectors and agents exchange, and the protocols they follow."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, Self, runtime_checkable

import jax
from jax import Array

from jaxrl.settings import leaf, pytree
from jaxrl.spec import EnvSpec

PyTree = Any
Scalar = float | Array
EnvLoop = Literal["compiled", "stepwise"]
Metrics = dict[str, Any]  # arrays, or `Mean`s
# From batches of achieved and desired goals to their rewards and, if the env says, terminations.
GoalReward = Callable[[PyTree, PyTree], tuple[Array, Array | None]]


class Mean(NamedTuple):
    """A metric of which an iteration has any number of values, even none."""

    total: Array
    values: Array


class Players(NamedTuple):
    """Each player's own part of a row, `[P]`.

    A player who is out of the game is `terminated` on every row, so those are fillers for it.
    """

    reward: Any
    terminated: Any
    truncated: Any

    @property
    def last(self) -> Any:
        return self.terminated | self.truncated


class TimeStep(NamedTuple):
    """One row of an env's stream, in NumPy or JAX arrays.

    An episode's last row holds its final observation. The action taken on that row is
    discarded, and the row after it is the `first` of the next episode. A game is one or more
    episodes: they differ only where a lost life ends an episode. With several `players`, `obs` has
    their axis, and the other fields are the team's.
    """

    obs: Any
    reward: Any  # what the learner sees, for the action that led to this row
    terminated: Any
    truncated: Any
    first: Any
    game_first: Any
    game_last: Any
    score: Any  # the game's raw return so far
    length: Any  # the game's transitions so far
    info: Any = None  # a float for each of the env's `info_keys`, and then each player's score
    players: Players | None = None

    @property
    def own(self) -> "TimeStep | Players":
        """The rewards and endings of whoever acts."""
        return self.players or self

    @property
    def present(self) -> Any:
        """Which players are in the game, if there are several."""
        return ~self.players.terminated if self.players else None

    @property
    def last(self) -> Any:
        return self.terminated | self.truncated


class Rollout(NamedTuple):
    """T actions between T + 1 rows, time-major. The last row starts the next rollout."""

    steps: TimeStep  # [T + 1, N]
    action: PyTree  # [T, N], as the policy drew it
    extras: PyTree  # [T, N], whatever else `act` returned
    carry: PyTree  # [N], before the first action


@pytree
@dataclass(frozen=True)
class Demonstrations:
    """An expert's episodes as one stream of rows, each episode's final observation included.

    The arrays are `[rows]`. They are None for an agent that has no expert, or only acts.
    """

    obs: Any = leaf()
    action: Any = leaf()  # as the env took it
    first: Any = leaf()
    last: Any = leaf()
    terminated: Any = leaf()  # None if the steps are not divided into episodes


@pytree
@dataclass(frozen=True)
class Job:
    """What an agent is built for."""

    spec: EnvSpec
    platform: str
    num_envs: int = 1
    iterations: float = 1.0  # schedules end here; a leaf, so that budgets share one program
    frames: int = 1  # how many are stacked along the first axis of each part of an observation
    goal_reward: GoalReward | None = None
    clip_rewards: bool = False
    side: Any = None  # from a `Blueprint` to a module that a wrapping agent joins to the network
    expert: Demonstrations = field(default_factory=Demonstrations)


class Act(Protocol):
    """Chooses the action of one env. Collectors `vmap` it."""

    def __call__(
        self, params: PyTree, key: Array, carry: PyTree, step: TimeStep, /
    ) -> tuple[PyTree, PyTree, PyTree]: ...


class Behavior(Protocol):
    """The half of an agent that acts. `params` is what `Agent.acting` returns."""

    def initial_carry(self) -> PyTree:
        """One env's memory before its first observation."""

    def act(
        self, params: PyTree, key: Array, carry: PyTree, step: TimeStep, *, greedy: bool = False
    ) -> tuple[PyTree, PyTree, PyTree]:
        """One env's action, its next carry, and extras for `learn`."""

    def value(self, params: PyTree, carry: PyTree, step: TimeStep) -> Array:
        """The expected discounted return, in the units of `step.reward`."""

    def distribution(self, params: PyTree, carry: PyTree, step: TimeStep) -> Any:
        """The `Distribution` that `act` draws from, as a batch of one."""

    def pretrained(self, params: PyTree) -> PyTree:
        """First `params` with the weights of the setting `pretrained`, which it reads."""


class Agent(Protocol):
    """An algorithm and its settings: a frozen pytree of pure functions that sees no env."""

    @property
    def job(self) -> Job: ...

    @property
    def rollout_length(self) -> int: ...

    @property
    def behavior(self) -> Behavior: ...

    def checked(self) -> Self:
        """This agent with its automatic settings filled in, or a `UsageError`."""

    def init(self, key: Array) -> PyTree:
        """The training state: parameters, optimiser, normalisers, any `Experience`."""

    def acting(self, state: PyTree) -> PyTree:
        """All that its behaviour needs, and what a saved policy holds."""

    def adopt(self, state: PyTree, params: PyTree) -> PyTree:
        """A first state that acts with a saved policy's `params`. Leading axes pass through."""

    def learn(self, state: PyTree, key: Array, rollout: Rollout) -> tuple[PyTree, Metrics]:
        """The state after learning from a rollout, and scalar metrics."""


def with_expert(agent: Agent, expert: Demonstrations) -> Agent:
    """Members of a population share one copy of it, which is kept apart from their settings."""

    def is_one(x: PyTree) -> bool:
        return isinstance(x, Demonstrations)

    return jax.tree.map(lambda x: expert if is_one(x) else x, agent, is_leaf=is_one)


def acting_shapes(agent: Agent) -> PyTree:
    """The shapes of what `agent.acting` returns."""
    agent = with_expert(agent, Demonstrations())
    return jax.eval_shape(lambda: agent.acting(agent.init(jax.random.key(0))))


@runtime_checkable
class DeviceEnv(Protocol):
    """One env as pure functions. Its state holds its own key."""

    spec: EnvSpec
    info_keys: tuple[str, ...]
    goal_reward: GoalReward | None
    size: None  # it runs any number of times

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
    group's `game_last`, `score`, `length` and `info` exactly, which a row's float32s do not.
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
    def goal_reward(self) -> GoalReward | None: ...

    def filmed(self, camera: Callable[[Any], None]) -> "HostEnv":
        """The same envs, which give `camera` an RGB picture of the first of them at every row."""

    def start(self, keys: Any) -> RunningEnvs:
        """Builds and resets an env for each key. `keys` is key data, `[groups, envs, 2]`."""


def info_columns(env: DeviceEnv | HostEnv, prefix: str = "info_") -> list[str]:
    """What the logs call the entries of its rows' `info`."""
    return [prefix + key for key in env.info_keys] + [f"return_{x}" for x in env.spec.players]
