"""What an algorithm is built for."""

from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import jax
from jax import Array

from jaxrl.config.fields import leaf, pytree
from jaxrl.core.env import GoalReward
from jaxrl.core.timestep import Rollout, TimeStep
from jaxrl.core.types import Metrics, PyTree
from jaxrl.spaces.env_spec import EnvSpec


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
class AlgorithmContext:
    """What an agent is built for."""

    spec: EnvSpec
    platform: str
    num_envs: int = 1
    iterations: float = 1.0  # schedules end here; a leaf, so that budgets share one program
    frames: int = 1  # how many are stacked along the first axis of each part of an observation
    goal_reward: GoalReward | None = None
    clip_rewards: bool = False
    side: Any = (
        None  # from a `NetworkConfig` to a module that a wrapping agent joins to the network
    )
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
    def context(self) -> AlgorithmContext: ...

    @property
    def rollout_length(self) -> int: ...

    @property
    def actor(self) -> Behavior: ...

    def validate(self) -> Self:
        """This agent with its automatic settings filled in, or a `UsageError`."""

    def init(self, key: Array) -> PyTree:
        """The training state: parameters, optimiser, normalisers, any `ReplayState`."""

    def policy_params(self, state: PyTree) -> PyTree:
        """All that its behaviour needs, and what a saved policy holds."""

    def load_params(self, state: PyTree, params: PyTree) -> PyTree:
        """A first state that acts with a saved policy's `params`. Leading axes pass through."""

    def update(self, state: PyTree, key: Array, rollout: Rollout) -> tuple[PyTree, Metrics]:
        """The state after learning from a rollout, and scalar metrics."""


def with_expert(algorithm: Agent, expert: Demonstrations) -> Agent:
    """Members of a population share one copy of it, which is kept apart from their settings."""

    def is_one(x: PyTree) -> bool:
        return isinstance(x, Demonstrations)

    return jax.tree.map(lambda x: expert if is_one(x) else x, algorithm, is_leaf=is_one)


def policy_shapes(algorithm: Agent) -> PyTree:
    """The shapes of what `agent.acting` returns."""
    algorithm = with_expert(algorithm, Demonstrations())
    return jax.eval_shape(lambda: algorithm.policy_params(algorithm.init(jax.random.key(0))))
