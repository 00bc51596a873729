"""The interfaces between envs and the rest of jaxrl.

An author writes a `JaxEnv`, or a `HostEnv` for a simulator that JAX cannot trace. The collectors
step a `DeviceEnv`, which jaxrl builds from a `JaxEnv`, or the `RunningEnvs` of a `HostEnv`.
"""

import abc
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
from jax import Array

from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError
from jaxrl.spaces.env_spec import EnvSpec

EnvLoop = Literal["compiled", "stepwise"]

# The values of some of an env's parameters, such as its gravity, by name.
EnvParams = dict[str, Any]
NO_PARAMS: Mapping[str, Any] = MappingProxyType({})

# Maps `[B]` achieved and desired goals to `[B]` rewards, and to `[B]` terminations if the env
# defines those.
GoalReward = Callable[[PyTree, PyTree], tuple[Array, Array | None]]

# Receives one RGB picture, `[height, width, 3]` in uint8.
PictureSink = Callable[[np.ndarray], None]


class EnvStep(NamedTuple):
    """Holds what one step of an env returns.

    In an env with P players, `obs` and `action_mask` have a first axis of P. The reward and the two
    flags are then `[P]`, or one value that holds for every player.

    Attributes:
        obs: The observation after the step. On an episode's last step it is the real final
            observation, and not the first one of the next episode.
        reward: The raw reward, a scalar.
        terminated: Whether the episode has reached a terminal state, whose value is zero.
        truncated: Whether the episode was cut short for another reason, so that the algorithm
            bootstraps from `obs`. jaxrl sets this flag itself at the time limit.
        action_mask: Which actions are allowed next, or None if all are. It has one entry for each
            value of each discrete part of the action.
        info: Scalars by name, which the setting `log_info` can log. It may nest.
    """

    obs: PyTree
    reward: Any = 0.0
    terminated: Any = False
    truncated: Any = False
    action_mask: Any = None
    info: Mapping[str, Any] | None = None


class JaxEnv(abc.ABC):
    """Describes one env as two pure functions, which jaxrl compiles and vmaps.

    The env does not reset itself and does not count steps. jaxrl adds the resets, the time limit,
    preprocessing, the scaling of actions, reward clipping and episode statistics.

    A subclass may also implement `GoalEnv`, and may declare `action_functions` and
    `action_points` to have structured actions.

    Attributes:
        observation_space: The space of one player's observation. It is a space of `jaxrl.spaces`
            or of Gymnasium, or a dict or tuple of such spaces.
        action_space: The space of one player's action, in the same form.
        time_limit: The number of steps after which jaxrl truncates an episode, or None for no
            limit. The setting `time_limit` replaces it.
        possible_agents: The names of the players, if there are several. Observations and actions
            then have a first axis over them.
        critic_keys: The parts of an observation that only the critic may see. The setting of this
            name adds to them, unless it is empty, which lets the actor see everything.
        log_info: The keys of `EnvStep.info` whose last value in each episode every run logs. The
            setting of this name adds to them.
        expensive_reset: Whether a reset costs about as much as a step or more. jaxrl then computes
            one only for the envs that have ended, and not for all envs at every step.
        step_seconds: The simulated time of one step, if a video is to play in real time.
        env_params: The numbers that a run may vary from one episode to the next, with their
            defaults, as a dict, a dataclass or a named tuple. `reset` and `step` read them from
            here, and find the episode's own values.
        policy_metadata: Facts that a program needs in order to run the policy elsewhere, such as a
            robot's joint names. They are text, numbers, lists or arrays, by name. A saved policy
            keeps them, and its ONNX file has them as metadata.
    """

    observation_space: Any
    action_space: Any
    time_limit: int | None = None
    possible_agents: Sequence[str] = ()
    critic_keys: Sequence[str] = ()
    log_info: Sequence[str] = ()
    expensive_reset: bool = False
    step_seconds: float | None = None
    env_params: Any = None
    policy_metadata: Mapping[str, Any] = MappingProxyType({})

    @abc.abstractmethod
    def reset(self, key: Array) -> tuple[PyTree, PyTree]:
        """Starts an episode.

        Args:
            key: A PRNG key, which must be the only source of randomness.

        Returns:
            The state, which is any pytree of arrays and PRNG keys, and the first observation. An
            env with action masks returns `EnvStep(obs, action_mask=mask)` as the second value.
        """

    @abc.abstractmethod
    def step(self, key: Array, state: PyTree, action: PyTree) -> tuple[PyTree, EnvStep]:
        """Takes one action.

        jaxrl also calls this once on the state in which an episode ended, and discards the result.

        Args:
            key: A new PRNG key.
            state: The state that `reset` or the previous step returned.
            action: A value of `action_space`, in the env's own units and inside its bounds.

        Returns:
            The next state, with the structure and shapes of `state`, and an `EnvStep`.
        """

    def carry_over(self, ended: PyTree, started: PyTree) -> PyTree:
        """Returns the state in which an env's next episode starts.

        Override it to keep something across episodes, such as the level of a curriculum.

        Args:
            ended: The state in which the last episode ended.
            started: The state that `reset` has just returned, with the first observation.
        """
        return started

    def with_env_params(self, values: EnvParams) -> Self:
        """Returns a shallow copy of the env in which some of `env_params` have other values.

        jaxrl calls this with traced values before each `reset` and `step`. Extend it if the env
        keeps something that is computed from its parameters, such as a simulator's model.
        """
        if isinstance(self.env_params, Mapping):
            changed = {**self.env_params, **values}
        elif isinstance(self.env_params, tuple):
            changed = self.env_params._replace(**values)  # type: ignore[attr-defined]
        else:
            changed = dataclasses.replace(self.env_params, **values)
        env = copy.copy(self)
        object.__setattr__(env, "env_params", changed)  # It may be frozen.
        return env

    def draw_state(self, state: PyTree) -> np.ndarray | None:
        """Draws a state for a video.

        Args:
            state: One state, as `reset` or `step` returned it.

        Returns:
            An RGB picture, `[height, width, 3]`, or None to have the observation drawn instead.
        """
        return None

    def draw_observation(self, obs: PyTree) -> np.ndarray | None:
        """Draws an observation for a video.

        Args:
            obs: One observation in NumPy arrays, after `greyscale` and `resize`.

        Returns:
            An RGB picture, `[height, width, 3]`, or None to let jaxrl draw the numbers.
        """
        return None


@runtime_checkable
class GoalEnv(Protocol):
    """Lets hindsight replay ask what a step would have paid under another goal.

    The observation must be a dict with the keys `achieved_goal` and `desired_goal`. The env may
    also have `compute_terminated`, which takes the same arguments and returns a flag.
    """

    def compute_reward(self, achieved_goal: PyTree, desired_goal: PyTree, info: Any) -> Any:
        """Returns the scalar reward for one pair of goals. `info` is always empty."""


@runtime_checkable
class DeviceEnv(Protocol):
    """Steps N envs on the device, resets included. The state of each holds its own PRNG key.

    The attributes mean what they do in `HostEnv`.
    """

    spec: EnvSpec
    info_keys: tuple[str, ...]
    goal_reward: GoalReward | None
    size: None
    can_fail: bool
    step_seconds: float | None
    env_params: Mapping[str, Any]
    why_no_params: str

    def unusable_params(self, values: EnvParams) -> dict[str, str]:
        """Does what `HostEnv.unusable_params` does."""

    def draw(self, state: PyTree, obs: PyTree) -> np.ndarray:
        """Returns an RGB picture of one env, from its state and its observation in NumPy arrays."""

    def reset(
        self, keys: Array, env_params: Mapping[str, Any] = NO_PARAMS
    ) -> tuple[PyTree, TimeStep]:
        """Starts an env for each of `[N]` keys, and returns their states and first timesteps.

        `env_params` holds `[N, ...]` values, which replace the defaults of those parameters.
        """

    def step(
        self,
        state: PyTree,
        previous: TimeStep,
        action: PyTree,
        env_params: Mapping[str, Any] = NO_PARAMS,
    ) -> tuple[PyTree, TimeStep]:
        """Returns the next states and timesteps. An env resets if `previous` ended its episode."""


class RunningEnvs(Protocol):
    """Steps live host envs, in equal groups of N that may step in the background.

    On the step after an episode's last, an env ignores its action and resets.

    In a run that sets env parameters, `send` also gets the keyword `env_params`, with `[N, ...]`
    values by name. An env that resets on that step takes its values, and the others ignore theirs.

    Attributes:
        first: The first timestep of each group, whose fields are `[N]` NumPy arrays.
    """

    first: list[TimeStep]

    def send(self, group: int, action: PyTree) -> None:
        """Starts a step of one group with `[N]` actions, which are in the env's own units."""

    def recv(self, group: int) -> TimeStep:
        """Waits for the step that `send` started, and returns the group's `[N]` timesteps."""

    def close(self) -> None:
        """Frees the envs. A group may be in the middle of a step."""


class TracedEnvs(Protocol):
    """Steps host envs from inside a compiled program.

    A `HostEnv` that allows the compiled loop returns `RunningEnvs` whose method `traced()` gives
    one of these.

    A timestep on the device is float32, which would round episode returns. So each group also has
    an opaque `stats` array, which holds its `episode_last`, `episode_return`, `length` and `info`
    exactly.

    Attributes:
        token: The first token. Calls run in the order in which they pass the token on.
        stats_shape: The shape and dtype of one group's `stats`.
    """

    token: Any
    stats_shape: Any

    def send(self, group: int, token: Array, action: PyTree) -> Array:
        """Starts a step of one group, and returns the token. No action can harm the envs."""

    def recv(
        self, group: int, token: Array, previous: TimeStep, stats: Array
    ) -> tuple[Array, TimeStep, Array]:
        """Waits for that step, and returns the token, the next timesteps and their `stats`."""

    def take_over(self) -> list[Any]:
        """Returns each group's `stats`, for the latest timesteps that `RunningEnvs` gave."""

    def hand_back(self, steps: list[TimeStep], stats: list[Any]) -> None:
        """Lets `RunningEnvs` go on from each group's latest timesteps and `stats`, in NumPy."""

    def unpack_stats(self, stats: Any) -> tuple[Any, ...]:
        """Returns the four fields of `stats` in NumPy, keeping any leading axes."""


class HostEnv(abc.ABC):
    """Describes envs that step outside JAX, and starts batches of them.

    A subclass sets `spec` and implements `start`. `EnvContext.timestep_builder` gives it the spec
    and the timesteps, with the run's settings applied.

    Attributes:
        spec: What the algorithm knows about the env.
        groups: The number of groups that step in turn.
        env_loop: The loop that must step the envs, or None if either may.
        info_keys: The names of the entries of a timestep's `info`.
        size: The number of envs if that is fixed, or None if `num_envs` decides.
        is_ready: Whether the user has built the env, so that there can be no second one.
        goal_reward: The reward function for hindsight replay, if the env has goals.
        can_fail: Whether a step may raise or hang. The trainer then looks for a failure after
            every iteration, and keeps a state that it can save.
        has_own_pace: Whether each env can step without the others. `start` must then return envs
            that also implement `jaxrl.rollout.own_pace.PacedEnvs`.
        step_seconds: The simulated time of one step, if a video is to play in real time.
        env_params: The defaults of the parameters that a run may vary, by name. In a run that sets
            some, `start` also gets the keyword `env_params`, with their first values,
            `[groups, N, ...]`.
        has_undeclared_params: Whether the env may take parameters that `env_params` does not name.
        why_no_params: What an error tells a user who sets a parameter, if the env has none.
    """

    spec: EnvSpec
    groups: int = 1
    env_loop: EnvLoop | None = "stepwise"
    info_keys: tuple[str, ...] = ()
    size: int | None = None
    is_ready: bool = False
    goal_reward: GoalReward | None = None
    can_fail: bool = False
    has_own_pace: bool = False
    step_seconds: float | None = None
    env_params: Mapping[str, Any] = NO_PARAMS
    has_undeclared_params: bool = False
    why_no_params: str = "its HostEnv declares none in env_params"

    @abc.abstractmethod
    def start(self, keys: np.ndarray) -> RunningEnvs:
        """Builds and resets an env for each key.

        A run calls this several times: for each batch of members, and for each evaluation.

        Args:
            keys: The data of PRNG keys, `[groups, N, 2]` in uint32. An env's randomness must
                depend on its own key alone.

        Returns:
            The envs, ready for their first actions.
        """

    def unusable_params(self, values: EnvParams) -> dict[str, str]:
        """Finds those of some parameters that a run cannot vary.

        Args:
            values: The parameters to check, with a value for each.

        Returns:
            The reason for each, as the rest of a sentence that begins with its name.
        """
        reason = (
            "cannot reach the envs in the compiled loop. Give the HostEnv env_loop = 'stepwise'"
        )
        return {} if self.env_loop == "stepwise" else dict.fromkeys(values, reason)

    def memory_per_env(self, room: float) -> float:
        """Returns the bytes that each env takes, so that a run can refuse too many, or else 0.

        Args:
            room: The bytes that there are for each env. Any upper bound that is below this will do
                as the result, which saves measuring.
        """
        return 0

    def as_gymnasium(self) -> Any:
        """Returns one env as a `gymnasium.Env` for `make_env`, or None to have jaxrl adapt it."""
        return None

    def with_rendering(self, sink: PictureSink) -> "HostEnv":
        """Returns the same envs, which give `sink` a picture of env 0 at every timestep."""
        raise UsageError(f"{type(self).__name__} draws no pictures: it has no with_rendering().")


def info_columns(env: DeviceEnv | HostEnv, prefix: str = "info_") -> list[str]:
    """Returns the names under which the logs show the entries of a timestep's `info`."""
    return [prefix + key for key in env.info_keys] + [f"return_{x}" for x in env.spec.players]
