"""Defines what envs give to an algorithm: timesteps, and rollouts of them.

Shapes use T for the length of a rollout, N for the number of envs and P for the number of agents.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.core.types import PyTree


class Players(NamedTuple):
    """Each agent's own reward and end flags, in a timestep of a multi-agent env.

    An agent that has died or not yet joined is `terminated` at every timestep, so its steps are
    masked out of the losses just as reset steps are.

    Attributes:
        reward: Each agent's reward, float32 `[..., P]`.
        terminated: Which agents have reached a terminal state or are absent, bool `[..., P]`.
        truncated: Which agents were cut short, as by a time limit, bool `[..., P]`.
    """

    reward: Any
    terminated: Any
    truncated: Any

    @property
    def last(self) -> Any:
        """This flag is true for the agents whose next action is discarded, `[..., P]`."""
        return self.terminated | self.truncated


class TimeStep(NamedTuple):
    """An observation, with the reward and the end flags of the action that led to it.

    When an episode ends, its last timestep holds the real final observation. The env then spends
    one step on resetting: it discards the action, and returns the `first` timestep of the next
    episode. `jaxrl.ops.returns.transitions` marks these reset steps as not `valid`.

    ```text
    obs        s0    s1    s2    s0'   s1'
    reward     0     r1    r2    0     r1'
    first      yes               yes
    last                   yes
    action     a0    a1    -     a0'   a1'
    ```

    With `episodic_life`, `terminated` and `first` mark each life, so that the learner treats a life
    as an episode. The `episode_` fields and `length` always describe the whole episode, across
    lives. In a multi-agent env, `obs` has an agent axis, `players` holds each agent's reward and
    flags, and the other fields describe the team.

    The fields are NumPy or JAX arrays with the same leading axes, such as `[N]` or `[T + 1, N]`.

    Attributes:
        obs: The observation after preprocessing, a pytree of arrays `[..., *shape]`.
        reward: The reward to learn from, after any clipping. It is 0 on a `first` timestep.
        terminated: Whether `obs` is a terminal state, whose value is 0.
        truncated: Whether the episode was cut short, as by a time limit, so that `obs` still has a
            value to bootstrap from. If both flags are set, `terminated` wins.
        first: Whether `obs` starts an episode or a life.
        episode_first: Whether `obs` starts a whole episode.
        episode_last: Whether `obs` ends a whole episode.
        episode_return: The sum of the episode's raw rewards so far.
        length: The number of the episode's transitions so far, as int32.
        info: A float for each of the env's `info_keys` followed by each agent's return, `[..., K]`,
            or None if there are neither.
        players: Each agent's reward and flags, or None in a single-agent env.
    """

    obs: Any
    reward: Any
    terminated: Any
    truncated: Any
    first: Any
    episode_first: Any
    episode_last: Any
    episode_return: Any
    length: Any
    info: Any = None
    players: Players | None = None

    @property
    def per_agent(self) -> "TimeStep | Players":
        """This is `players` in a multi-agent env, and otherwise the timestep itself.

        Both have `reward`, `terminated`, `truncated` and `last`, so code that reads them through
        this property works for any number of agents.
        """
        return self.players or self

    @property
    def alive(self) -> Any:
        """This flag is true for the agents that take part, `[..., P]`, or None for one agent."""
        return ~self.players.terminated if self.players else None

    @property
    def last(self) -> Any:
        """This flag is true if `obs` is a final observation, so the next step is a reset step."""
        return self.terminated | self.truncated


def valid_steps(steps: TimeStep | Players) -> Any:
    """Returns which of the T actions between timesteps `[T + 1, ...]` the env really took.

    When an episode ends, the env spends one step on resetting, and discards that step's action.
    """
    return ~steps.last[:-1]


class Rollout(NamedTuple):
    """T actions of each of N envs, and the T + 1 timesteps around them.

    `action[t]` was chosen for `steps.obs[t]`, and earned `steps.reward[t + 1]`. The last timestep
    is there to bootstrap from, and is also the first one of the next rollout. In a multi-agent env,
    observations and actions have an agent axis after N.

    Attributes:
        steps: The timesteps, with arrays `[T + 1, N, ...]`.
        action: The actions as the policy sampled them, before any scaling or clipping,
            `[T, N, ...]`.
        extras: Whatever else the actor returned, such as log-probabilities, `[T, N, ...]`.
        carry: The actor's recurrent state before the first action, `[N, ...]`.
    """

    steps: TimeStep
    action: PyTree
    extras: PyTree
    carry: PyTree

    @property
    def obs(self) -> PyTree:
        """The observation on which each action was taken, `[T, N, ...]`."""
        return jax.tree.map(lambda x: x[:-1], self.steps.obs)

    @property
    def next_obs(self) -> PyTree:
        """The observation that followed each action, `[T, N, ...]`, also at an episode's end."""
        return jax.tree.map(lambda x: x[1:], self.steps.obs)

    @property
    def valid(self) -> Any:
        """False on reset steps, whose action was discarded and must be masked out, `[T, N]`."""
        return valid_steps(self.steps.per_agent)

    @property
    def reward(self) -> Any:
        """The reward of each action, `[T, N]`. It is 0 on reset steps."""
        return jnp.where(self.valid, self.steps.per_agent.reward[1:], 0.0)

    def with_reward(self, reward: Any) -> "Rollout":
        """Returns this rollout with other rewards, `[T, N]`, for its actions."""
        padded = jnp.pad(reward, [(1, 0)] + [(0, 0)] * (reward.ndim - 1))
        if self.steps.players:
            steps = self.steps._replace(players=self.steps.players._replace(reward=padded))
        else:
            steps = self.steps._replace(reward=padded)
        return self._replace(steps=steps)
