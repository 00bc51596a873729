"""The interface between an algorithm and the trainer."""

import abc
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import jax
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl.config.fields import leaf
from jaxrl.config.settings import Settings
from jaxrl.core import combinations
from jaxrl.core.context import AlgorithmContext, with_data
from jaxrl.core.timestep import Rollout, TimeStep
from jaxrl.core.types import Metrics, PyTree
from jaxrl.spaces import Box, Discrete, Space, StructuredAction


class SupportedActions(NamedTuple):
    """The action spaces on which an algorithm can train.

    Attributes:
        description: Completes the sentence "It needs ...".
        test: Returns whether an action space is one of them.
        teams: Whether it also trains envs with several players.
    """

    description: str
    test: Callable[[Space], bool]
    teams: bool = False


def _is_bounded(space: Space) -> bool:
    parts = spaces.leaves(space).values()
    return all(isinstance(x, Box) and (x.is_bounded or x.scaled) for x in parts)


ANY_ACTIONS = SupportedActions("any actions", lambda _: True, teams=True)
PLAIN_ACTIONS = SupportedActions(
    "actions without arguments", lambda space: not isinstance(space, StructuredAction)
)
DISCRETE_ACTIONS = SupportedActions("one Discrete action", lambda x: isinstance(x, Discrete))
BOUNDED_ACTIONS = SupportedActions("continuous actions with finite bounds", _is_bounded)


class Act(Protocol):
    """Chooses the action of one env, as `Actor.act` does. The collectors `vmap` it."""

    def __call__(
        self, params: PyTree, key: Array, carry: PyTree, step: TimeStep, /
    ) -> tuple[PyTree, PyTree, PyTree]: ...


class Explorer(Protocol):
    """What collects the rollouts of training. Every `Actor` is one."""

    def initial_carry(self) -> PyTree:
        """Returns what one env keeps from step to step, before its first observation."""

    def act(
        self, params: PyTree, key: Array, carry: PyTree, step: TimeStep
    ) -> tuple[PyTree, PyTree, PyTree]:
        """Returns the action, the next carry, and what `update` gets as `rollout.extras`."""


class Actor(Protocol):
    """The half of an algorithm that acts. Each method sees one timestep of one env.

    `params` is what `Algorithm.policy_params` returns. On host envs one actor serves all members
    of a population, so any setting that acting depends on must be in `params`.
    """

    def initial_carry(self) -> PyTree:
        """Returns one env's recurrent state before its first observation, or `()`."""

    def act(
        self, params: PyTree, key: Array, carry: PyTree, step: TimeStep, *, greedy: bool = False
    ) -> tuple[PyTree, PyTree, PyTree]:
        """Returns the action, the next carry, and what `update` gets as `rollout.extras`.

        With `greedy`, the action is the most likely one and owes nothing to the key, as in an
        evaluation.
        """

    def value(self, params: PyTree, carry: PyTree, step: TimeStep) -> Array:
        """Returns the expected discounted return, in the units of `step.reward`."""

    def distribution(self, params: PyTree, carry: PyTree, step: TimeStep) -> Any:
        """Returns the `Distribution` that `act` draws from, as a batch of one."""


class Algorithm(Settings, abc.ABC):
    """An RL algorithm and its settings: pure functions that never see an env.

    Most algorithms extend `OnPolicyAlgorithm` or `OffPolicyAlgorithm`, which implement these
    methods. Every algorithm has the setting `rollout_length`, T. The trainer calls `update` under
    `jit` and `vmap`, so the float settings on `self` are traced. They follow their schedules.

    Attributes:
        context: The env's spaces and the other facts about the run.
        supported_actions: `ANY_ACTIONS`, `PLAIN_ACTIONS`, `DISCRETE_ACTIONS` or `BOUNDED_ACTIONS`
            from `jaxrl.algorithms`, or a `SupportedActions` of your own.
        combines_actions: Whether, if it needs one Discrete action, it also trains on several
            discrete entries. `init`, `update` and the model then get a Discrete space of their
            combinations. This needs the usual actor of a `NetworkAlgorithm`.
        preset: The name of the file of tuned settings that it starts from. A subclass inherits
            it, and the subclass's own defaults override it.
        defaults: New defaults for any settings by name, such as `{"lr": 1e-3, "num_envs": 8}`.
        model: The class of its network, if that is always the same one.
        has_critic: Whether `Policy.value` means something.
        uses_loss_terms: Whether its loss includes the user's `loss_terms`.
        uses_rewards: Whether it learns from the env's rewards, which `reward_transforms` change.
    """

    supported_actions: ClassVar[SupportedActions] = PLAIN_ACTIONS
    combines_actions: ClassVar[bool] = False
    preset: ClassVar[str] = "general"
    defaults: ClassVar[Mapping[str, Any]] = {}
    model: ClassVar[Any] = None
    has_critic: ClassVar[bool] = True
    uses_loss_terms: ClassVar[bool] = False
    uses_rewards: ClassVar[bool] = True

    context: AlgorithmContext = leaf()

    if TYPE_CHECKING:

        @property
        def rollout_length(self) -> int: ...

    @property
    @abc.abstractmethod
    def actor(self) -> Actor:
        """The half of the algorithm that acts."""

    @property
    def explorer(self) -> Explorer:
        """What acts in training. Override it for exploration that keeps a state of its own.

        Evaluations, saved policies and exports use the `actor` alone. If that has a memory, the
        explorer's carry must be the actor's.
        """
        return self.actor

    def validate(self) -> Self:
        """Checks the settings once, before anything is compiled.

        An override ends with `return super().validate()`.

        Returns:
            The algorithm, with the settings that depend on the env filled in.

        Raises:
            UsageError: If the settings do not go together.
        """
        return self

    @abc.abstractmethod
    def init(self, key: Array) -> PyTree:
        """Returns the first training state: a pytree of arrays, which checkpoints hold."""

    @abc.abstractmethod
    def update(self, state: PyTree, key: Array, rollout: Rollout) -> tuple[PyTree, Metrics]:
        """Learns from one rollout. `self.context.iteration` and `.step` say how far the run is.

        Args:
            state: What `init` or the last `update` returned.
            key: A PRNG key that is new in each iteration.
            rollout: The last T steps of all N envs.

        Returns:
            The next state, with the same structure, shapes and dtypes, and a dict of scalar
            metrics, which become columns of the logs.
        """

    @abc.abstractmethod
    def policy_params(self, state: PyTree) -> PyTree:
        """Returns all that the actor needs of a state. This is what a saved policy holds."""

    @abc.abstractmethod
    def load_params(self, state: PyTree, params: PyTree) -> PyTree:
        """Returns a first state that acts with a saved policy's `params`, as for `init_from`.

        Both arguments may have a leading axis for the members of a population.
        """

    def initial_params(self, has_start: bool) -> dict[str, np.ndarray]:
        """Returns arrays that replace freshly initialised ones, such as pretrained weights.

        It runs outside `jit`, so it may read files. The keys are paths in `policy_params`, such
        as "weights/value/kernel". `has_start` says that the run starts from the policy of
        `init_from`, which these arrays would override.
        """
        return {}


def has_memory(actor: Actor) -> bool:
    """Returns whether an actor keeps anything from one step to the next."""
    return bool(jax.tree.leaves(jax.eval_shape(actor.initial_carry)))


def with_actors_carry(algorithm: Algorithm, rollout: Rollout) -> Rollout:
    """Drops any state of the algorithm's `explorer` from a rollout."""
    actor = algorithm.actor
    if type(algorithm.explorer) is type(actor) or has_memory(actor):
        return rollout
    return rollout._replace(carry=actor.initial_carry())


def policy_shapes(algorithm: Algorithm) -> PyTree:
    """Returns the shapes of what `algorithm.policy_params` returns."""
    algorithm = combinations.as_learner(with_data(algorithm, None))
    return jax.eval_shape(lambda: algorithm.policy_params(algorithm.init(jax.random.key(0))))
