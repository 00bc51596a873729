"""Runs fixed policies for whole episodes, to evaluate or record them.

M is the number of members, N the number of envs of each, and T the length of a rollout.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl.core import keys
from jaxrl.core.algorithm import Act
from jaxrl.core.env import NO_PARAMS, DeviceEnv, EnvParams, HostEnv, info_columns
from jaxrl.core.keys import Purpose, derive
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import PyTree
from jaxrl.rollout import host_collector
from jaxrl.rollout.device import DeviceCollector
from jaxrl.rollout.host import HostLayout
from jaxrl.rollout.host_collector import HostCollector
from jaxrl.rollout.loop_choice import LoopChoice
from jaxrl.runtime import xla
from jaxrl.runtime.mesh import BY_MEMBER, SHARED, DeviceMesh, shapes

_SECONDS_BETWEEN_LINES = 10


class EvalRunner:
    """Compiled programs that run several policies, each in its own envs, on one local device.

    Args:
        env: The kind of env to run.
        act: The policy, as a function of one env's timestep.
        initial_carry: The policy's carry for one env before its first step.
        param_shapes: The shapes of one member's parameters.
        num_envs: N, the number of envs for each member.
        members: M, the number of policies that run at once.
        length: T, the number of steps in each rollout.
        keep_states: Whether a rollout's `extras` are the states of device envs, to draw them.
        env_params: The values that some of the env's parameters have in every episode.
    """

    def __init__(
        self,
        env: DeviceEnv | HostEnv,
        act: Act,
        initial_carry: PyTree,
        param_shapes: PyTree,
        *,
        num_envs: int,
        members: int = 1,
        length: int = 64,
        keep_states: bool = False,
        env_params: Mapping[str, Any] = NO_PARAMS,
    ) -> None:
        self.env = env
        self.num_envs = num_envs
        self.members = members
        self._env_params = {name: np.stack([x] * members) for name, x in env_params.items()}
        self._mesh = DeviceMesh(xla.local_devices()[:1])
        self._host: HostCollector | None = None
        if isinstance(env, DeviceEnv):
            collector = DeviceCollector(env, act, initial_carry, num_envs, length, keep_states)
            self._compile_for_device(collector, param_shapes)
        else:
            layout = HostLayout(
                env,
                act,
                initial_carry,
                param_shapes,
                self._mesh,
                members=members,
                num_envs=num_envs,
                length=length,
            )
            # Each evaluation builds new envs, and usually ends before compiling for them pays off.
            choice = LoopChoice(layout, default="stepwise")
            programs = xla.compile_all(host_collector.lower(layout).items())
            self._host = HostCollector(choice, programs)

    def rollouts(
        self,
        params: PyTree,
        roots: np.ndarray,
        attempt: int = 0,
        env_params: EnvParams | None = None,
    ) -> Generator[Rollout, None, None]:
        """Starts new envs and yields their rollouts, until the generator is closed.

        Args:
            params: The members' parameters, `[M, ...]`.
            roots: The data of each member's root key, `[M, 2]`. Other keys are derived from it in
                the same way as in training.
            attempt: Each number gives other keys, and so other episodes.
            env_params: Each member's own values, `[M, ...]`, in place of the runner's.

        Yields:
            Rollouts with a leading member axis. They are in NumPy except for the observations,
            which stay on the device until the next rollout overwrites them.
        """
        if attempt:
            roots = keys.derived(roots, Purpose.EVALUATE, attempt)
        by_env = self._for_each_env(env_params or self._env_params)
        params, device_roots = self._mesh.put((params, roots), BY_MEMBER)
        if self._host:
            with contextlib.closing(self._host.choice.start(roots, 0, by_env)) as envs:
                length = self._host.layout.writer.length
                envs.at_resets = {name: x[:, None].repeat(length, 1) for name, x in by_env.items()}
                for number in itertools.count():
                    yield _to_numpy(self._host.collect(envs, params, device_roots, number))
        else:
            (state,) = self._begin(device_roots, by_env)
            for number in itertools.count():
                state, rollout = self._collect(
                    state, params, device_roots, np.int32(number), by_env
                )
                yield _to_numpy(rollout)

    def _for_each_env(self, env_params: EnvParams) -> EnvParams:
        """Repeats `[M, ...]` values to `[M, N, ...]`."""
        return {name: x[:, None].repeat(self.num_envs, 1) for name, x in env_params.items()}

    def _compile_for_device(self, collector: DeviceCollector, param_shapes: PyTree) -> None:
        def begin(root: Array, env_params: EnvParams) -> tuple[PyTree]:
            key = derive(jax.random.wrap_key_data(root), Purpose.ENVS)
            return (collector.init(key, env_params),)

        def collect(
            state: PyTree, params: PyTree, root: Array, number: Array, env_params: EnvParams
        ) -> tuple[PyTree, ...]:
            key = derive(jax.random.wrap_key_data(root), Purpose.ACT, number)
            return collector.collect(state, params, key, env_params)

        roots = np.zeros((self.members, 2), np.uint32)
        env_params = (self._for_each_env(self._env_params), BY_MEMBER)
        lowered_begin = self._mesh.lower(begin, (roots, BY_MEMBER), env_params, out=(BY_MEMBER,))
        lowered_collect = self._mesh.lower(
            collect,
            (lowered_begin.out_info[0], BY_MEMBER),
            (shapes(param_shapes, self.members), BY_MEMBER),
            (roots, BY_MEMBER),
            (np.int32(0), SHARED),
            env_params,
            out=(BY_MEMBER, BY_MEMBER),
        )
        lowered = {"begin": lowered_begin, "collect": lowered_collect}
        self._begin, self._collect = xla.compile_all(lowered.items()).values()


def _to_numpy(rollout: Rollout) -> Rollout:
    """Copies everything but the observations to the host."""
    small = jax.tree.map(np.array, rollout._replace(steps=rollout.steps._replace(obs=None)))
    return small._replace(steps=small.steps._replace(obs=rollout.steps.obs))


@dataclass(frozen=True)
class EpisodeResults:
    """Each member's episodes, in the order of their envs."""

    returns: np.ndarray  # [M, episodes], and NaN for a member in `errors`
    lengths: np.ndarray  # [M, episodes]
    info: np.ndarray  # [M, episodes, info keys]
    cut: np.ndarray  # [M]: how many episodes were cut short at `max_steps`
    errors: dict[int, str]  # What was NaN or infinite, by member.


def run_episodes(
    runner: EvalRunner,
    params: PyTree,
    roots: np.ndarray,
    *,
    episodes: int,
    max_steps: int,
    env_params: EnvParams | None = None,
    should_stop: Callable[[], bool] = lambda: False,
    say: Callable[[str], None] = lambda _: None,
) -> EpisodeResults:
    """Runs each member's policy for a number of whole episodes.

    Each env runs a quota of the episodes that is fixed beforehand, because taking the first
    episodes to end would favour short ones.

    Args:
        runner: The programs for this env and policy.
        params: The members' parameters, `[M, ...]`.
        roots: The data of each member's root key, `[M, 2]`.
        episodes: The number of episodes for each member.
        max_steps: An episode that reaches this length counts with its return so far. An env cannot
            be reset from outside, so a new env then runs the rest of its quota.
        env_params: Each member's values of the env's parameters, `[M, ...]`, if they differ.
        should_stop: It is called before each rollout.
        say: Receives a line on the progress now and then, if the episodes take long.

    Raises:
        InterruptedError: If `should_stop` returns True.
    """
    members = runner.members
    wanted = quotas(episodes, runner.num_envs)
    offsets = wanted.cumsum() - wanted  # Where each env's episodes start in the results.
    done = np.zeros((members, runner.num_envs), int)
    returns = np.zeros((members, episodes))
    lengths = np.zeros((members, episodes), int)
    info = np.zeros((members, episodes, len(info_columns(runner.env))))
    cut = np.zeros(members, int)
    errors = {}

    def record(rollout: Rollout, active: np.ndarray) -> None:
        """Stores the episodes that end in a rollout, and clears `active` for envs that are done."""
        for member, cause in find_non_finite(rollout, active).items():
            errors[member] = cause
            active[member] = False
            done[member] = wanted
        steps = jax.tree.map(lambda x: x[:, 1:], rollout.steps._replace(obs=None))
        ended = (steps.episode_last | (steps.length >= max_steps)) & active[:, None]
        for t in np.flatnonzero(ended.any((0, 2))):
            m, n = np.nonzero(ended[:, t] & active)
            episode = offsets[n] + done[m, n]
            returns[m, episode] = steps.episode_return[m, t, n]
            lengths[m, episode] = steps.length[m, t, n]
            if steps.info is not None:
                info[m, episode] = steps.info[m, t, n]
            whole = steps.episode_last[m, t, n]
            np.add.at(cut, m, ~whole)
            done[m, n] += 1
            active[m, n] = whole & (done[m, n] < wanted[n])

    attempts = itertools.count()
    next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
    while (done < wanted).any():
        active = done < wanted
        rollouts = runner.rollouts(params, roots, next(attempts), env_params)
        with contextlib.closing(rollouts):
            while active.any():
                if should_stop():
                    raise InterruptedError
                rollout = next(rollouts)
                record(rollout, active)
                if active.any() and time.monotonic() >= next_line:
                    next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
                    length = rollout.steps.length[:, -1][active].max()
                    say(_describe_progress(done.sum(), returns.size, length, max_steps))
    returns[list(errors)] = np.nan
    info[list(errors)] = np.nan
    return EpisodeResults(returns, lengths, info, cut, errors)


def quotas(episodes: int, num_envs: int) -> np.ndarray:
    """Returns how many of the episodes each env runs."""
    return np.array([len(range(i, episodes, num_envs)) for i in range(num_envs)])


def _describe_progress(ended: int, episodes: int, length: int, max_steps: int) -> str:
    text = (
        f"{ended:,} of {episodes:,} episodes have ended, and the longest of the others has taken "
        f"{length:,} of at most {max_steps:,} steps"
    )
    return text if ended else f"{text}. If this env never ends one, train it with --time-limit."


def find_non_finite(rollout: Rollout, active: np.ndarray) -> dict[int, str]:
    """Finds each member's first action, reward or observation that is NaN or infinite.

    Args:
        rollout: A rollout from `EvalRunner.rollouts`.
        active: Which envs to look at, `[M, N]`.

    Returns:
        A description of the value for each member that has one.
    """
    parts = (np.isfinite(x).reshape(*x.shape[:3], -1) for x in jax.tree.leaves(rollout.action))
    bad_action = ~np.all([finite.all(-1) for finite in parts], 0)
    bad = (bad_action | ~np.isfinite(rollout.steps.episode_return[:, 1:])) & active[:, None]
    observations = jax.tree.leaves(rollout.steps.obs)
    errors = {}
    for member in np.flatnonzero(bad.any((1, 2))).tolist():
        t, env = np.argwhere(bad[member])[0]
        if not all(np.isfinite(x[member, t, env]).all() for x in observations):
            cause = "the observation of"
        elif bad_action[member, t, env]:
            cause = "the policy's action for"
        else:
            cause = "the reward of"
        errors[member] = f"{cause} env {env} is NaN or infinite"
    return errors
