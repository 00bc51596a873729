"""From what a user gave to a checked agent and env, before anything runs or is written."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxrl import spaces
from jaxrl.algorithms import algorithm_class, check_spaces
from jaxrl.algorithms.imitation.expert import Expert
from jaxrl.algorithms.presets import preset
from jaxrl.config import fields, literals, tables, trust
from jaxrl.config.fields import Setting, override, parse
from jaxrl.config.tables import Values
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.context import Agent, AlgorithmContext, Demonstrations
from jaxrl.core.env import DeviceEnv, HostEnv
from jaxrl.core.types import PyTree
from jaxrl.data import demonstrations
from jaxrl.envs import suites
from jaxrl.envs.env_settings import STACKS_ITSELF, EnvId, EnvSettings
from jaxrl.envs.workers.resources import EnvResources
from jaxrl.errors import ErrorCollector, UsageError
from jaxrl.networks.network_settings import has_large_images
from jaxrl.policy import policy
from jaxrl.policy.policy import Policy
from jaxrl.runtime import xla
from jaxrl.spaces.env_spec import EnvSpec
from jaxrl.storage.config_file import Config
from jaxrl.training import budget, warm_start
from jaxrl.training.run_settings import MAX_EVAL_ENVS, RunSettings

_INT32_MAX = 2**31 - 1  # the device counts iterations and a rollout's rows in int32
_BYTES_BESIDE_OBS = 32  # the least that a row's reward, flags, action and extras take
_EVAL_GAMES = 10
_CHOOSING_THE_ENV = ("backend", "wrapper", "atari_protocol")
_STORED_ONLY_IF_SET = (
    *("seeds", "sweep", "init_from", "callbacks", "stop_return", "log_info", "env_loop"),
    "loggers",
    *("time_limit", "atari_protocol"),
    *("max_trajectories", "expert_time_limit"),
    *("frame_stack", "critic_keys", "action_mask", "pretrained", "network", "model_from"),
)


@dataclass(frozen=True)
class Experiment:
    """One choice of settings, ready to start. `config` holds every setting that it uses."""

    config: Config
    run: RunSettings
    source: ObjectRef  # the env as the user gave it
    env_id: EnvId
    env: DeviceEnv | HostEnv
    eval_env: DeviceEnv | HostEnv | None
    algorithm: Agent
    iterations: int  # with an endless budget, as many as the device can count
    idle: dict[str, str]  # the user's settings that it would not use, each with a message
    mistakes: list[str]  # the caller must report these, and not start

    @property
    def steps_per_iteration(self) -> int:
        """Steps per iteration."""
        return self.algorithm.context.num_envs * self.algorithm.rollout_length

    @property
    def steps(self) -> int:
        """The budget, rounded up to whole iterations."""
        return self.iterations * self.steps_per_iteration

    @functools.cached_property
    def description(self) -> str:
        """What a saved policy says of itself. Numbers that a caller traces are left out."""
        of_run = fields.declared(RunSettings, Expert)
        values = {
            name: value
            for name, value in self.config.settings.items()
            if name not in of_run and not _is_traced(value)
        }
        return policy.describe(self.config.algo, self.config.env, values, self.env.spec)

    def policy(self, params: PyTree) -> Policy:
        values = self.config.settings | {"env": self.source}
        modules = tuple(code for name in trust.MODULES for code in trust.named(values.get(name)))
        of_env = {name: values[name] for name in trust.OF_ENV if name in values}
        return Policy(params, self.description, trust.Trusted(modules, of_env))


def known_settings(algo: str) -> dict[str, Setting]:
    return fields.declared(RunSettings, EnvSettings, algorithm_class(algo))


class ConfigResolver:
    """Plans runs of one algorithm on one env. Plans with the same env settings share their env.

    `same_env` says whether the settings of a file were written for this env, and `start` is
    the policy of `init_from`. Envs that are written in Python join `fleet`.
    """

    def __init__(
        self,
        algo: str,
        env: Any,
        same_env: bool = True,
        start: Policy | None = None,
        env_resources: EnvResources | None = None,
    ) -> None:
        self._algo, self._env, self.same_env = algo, suites.read(env), same_env
        self.env_resources = env_resources or EnvResources(0)
        self.known, self._start = known_settings(algo), start
        if start:
            warm_start.check_algorithm(start, algo)
        self._ids: dict[str, EnvId] = {}
        self._load = functools.cache(demonstrations.load)
        self._envs: dict[str, DeviceEnv | HostEnv] = {}

    def experiment(self, stored: Values, given: Values) -> Experiment:
        """Lays a file's `stored` settings over the preset, and the `given` ones over those.

        Both come from `parse`. Only a mistake that leaves nothing to plan with is raised.
        """
        known, mistakes = self.known, ErrorCollector()
        if not self.same_env:
            stored = {name: x for name, x in stored.items() if not known[name].env_specific}
            stored = stored if stored.get("workers") else tables.without(stored, "workers")
        chosen = override(known, stored, given)
        env_id = self._find(chosen)
        inherited = warm_start.inherited(self._start, known) if self._start else {}
        laid = functools.partial(self._laid, env_id, inherited, chosen)

        # What a preset says of the envs does not depend on their images.
        env_settings = fields.build(EnvSettings, laid(pixels=False)[1])
        env = self._make(env_id, env_settings, training=True)
        check_spaces(self._algo, env.spec)
        usual, values = laid(has_large_images(env.spec.observation))
        values["num_envs"] = _size(env, "num_envs", env_settings.num_envs, chosen)
        if env_id.family in STACKS_ITSELF:
            values["frame_stack"] = env_settings.view.frames(env_id)
        batch, endless = values["num_envs"] * values["rollout_length"], values["steps"] == math.inf
        iterations = _INT32_MAX if endless else -(-values["steps"] // batch)
        _check_size(values, iterations)
        horizon = math.inf if endless else float(iterations)
        context = self._job(env, values, horizon, mistakes)
        if values["exact_resume"] and "save_replay" in known:
            values["save_replay"] = _saved_for_exact_resume(values["save_replay"], mistakes)
        algorithm: Agent = fields.build(algorithm_class(self._algo), values, context=context)
        with mistakes.noted():
            algorithm = algorithm.validate()

        values |= {name: x for name, x in fields.flatten(algorithm).items() if x is not None}
        _fill_intervals(values, batch, usual["steps"] if endless else values["steps"])
        if not isinstance(env, DeviceEnv):
            values["env_groups"] = env.groups
        if "eval_envs" not in given and given.get("eval_episodes") and values["eval_envs"]:
            values["eval_envs"] = min(values["eval_envs"], given["eval_episodes"])
        eval_env = None
        with mistakes.noted():
            eval_env = self._eval_env(env_id, env_settings, env, values)
        if self._start:
            sound = None if mistakes.lines else algorithm
            mistakes.lines += warm_start.mismatches(self._start, inherited, values, sound)

        is_recurrent = bool(
            mistakes.lines or jax.tree.leaves(jax.eval_shape(algorithm.actor.initial_carry))
        )
        facts: Values = {"family": env_id.family, "spec": env.spec, "remembers": is_recurrent}
        facts["on_device"] = isinstance(env, DeviceEnv)
        unused = _unused(known, values, **facts)
        # A file's setting is no mistake if only an override makes it idle.
        facts["remembers"] |= any(map(stored.get, ("core", "network", "communication")))
        idle_in_file = (
            _unused(known, values | stored, **facts).keys() & stored.keys() & chosen.keys()
        )
        if not self.same_env or stored.get("backend", env_id.backend) != env_id.backend:
            idle_in_file.clear()
        if given.get("init_from"):
            idle_in_file.discard("log_std_init")
        shown = values | chosen
        idle = {
            name: f"{name} = {shown[name]!r} would have no effect: it needs {needs}."
            for name, needs in unused.items()
            if name in given or name in idle_in_file
        }
        unused |= {
            name: ""
            for name in _STORED_ONLY_IF_SET
            if name in known and values[name] == known[name].default
        }
        used = {name: values[name] for name in known if name not in unused}
        mistakes.lines += budget.errors(known, used)
        config, run = Config(self._algo, self._env.name, used), fields.build(RunSettings, values)
        of_env = self._env, env_id, env, eval_env
        return Experiment(config, run, *of_env, algorithm, iterations, idle, mistakes.lines)

    def _find(self, chosen: Values) -> EnvId:
        """Once for all members that differ in nothing which could choose another env."""
        names = [sorted(chosen.get(name, ())) for name in ("env_kwargs", "eval_env_kwargs")]
        key = repr([names, "workers" in chosen, *map(chosen.get, _CHOOSING_THE_ENV)])
        if key not in self._ids:
            self._ids[key] = suites.choose(self._env, chosen)
        return self._ids[key]

    def _laid(
        self, env_id: EnvId, inherited: Values, chosen: Values, pixels: bool
    ) -> tuple[Values, Values]:
        """The values that are usual for the env, and this run's.

        A wrapped algorithm brings its own defaults, and its preset lies beneath the wrapper's.
        """
        known, wrapped = self.known, fields.chosen_options(algorithm_class(self._algo), chosen)
        tuned: Values = {}
        # A wrapper may change the units of any env. Atari's protocol settles its own.
        custom = env_id.family == "custom" or bool(chosen.get("wrapper"))
        custom &= env_id.family != "atari"
        for algo in (*wrapped, self._algo):
            own = parse(known, preset(algo, env_id.family, env_id.id, pixels, custom))
            tuned = override(known, tuned, own)
        declared = known | fields.declared(*wrapped.values())
        usual = {name: s.default for name, s in declared.items()}
        # One that moves by default, as exploration does, is of no use as a constant.
        spare = [
            name for name in budget.dependent_schedules(tuned) if known[name].default == "constant"
        ]
        fixed: Values = dict.fromkeys(spare if chosen.get("steps") == math.inf else (), "constant")
        if chosen.get("freeze_encoder") and isinstance(chosen.get("encoder"), ObjectRef):
            fixed["normalize_obs"] = False  # it was trained on other inputs
        if chosen.get("hindsight"):  # the rewards of real goals say little of the replayed ones
            fixed |= {"normalize_reward": False, "center_rewards": False}
        own = override(known, tuned | fixed | inherited, chosen)
        return usual | tuned, usual | own | {"backend": env_id.backend}

    def _job(
        self, env: DeviceEnv | HostEnv, values: Values, iterations: float, mistakes: ErrorCollector
    ) -> AlgorithmContext:
        """Of an expert, it also fills in the checksum, and says what was loaded."""
        expert = Demonstrations()
        if "expert" in self.known:
            with mistakes.noted():
                loaded = self._load(fields.build(Expert, values), env.spec)
                expert, values["expert_sha256"] = loaded.rows, loaded.sha256
                self.env_resources.notices.append(loaded.remark)
        return AlgorithmContext(
            env.spec,
            xla.platform(),
            values["num_envs"],
            iterations,
            frames=values["frame_stack"] or 1,
            goal_reward=env.goal_reward,
            clip_rewards=values["clip_rewards"],
            expert=expert,
        )

    def _eval_env(
        self, env_id: EnvId, of_training: EnvSettings, trained_on: Any, values: Values
    ) -> DeviceEnv | HostEnv | None:
        """Also fills in how many games are played, and in how many envs."""
        if not values["eval_every"]:
            return None
        if getattr(trained_on, "is_ready", False):
            raise UsageError(
                "evaluation needs envs of its own, and this one is built already. Give a class or "
                "a function that makes it."
            )
        games = values["eval_episodes"] or max(_EVAL_GAMES, values["eval_envs"] or 0)
        num_envs = values["eval_envs"] or min(games, MAX_EVAL_ENVS)
        if num_envs > games and not trained_on.size:
            raise UsageError(
                f"eval_envs = {num_envs} is more than eval_episodes = {games}, so some would have "
                "nothing to play. Lower the first, or raise the second."
            )
        options = values["eval_env_kwargs"]
        try:
            env = self._make(env_id, of_training.for_evaluation(num_envs, options))
        except UsageError as error:
            raise UsageError(str(error).replace("env_kwargs", "eval_env_kwargs")) from None
        values.update(eval_episodes=games, eval_envs=_size(env, "eval_envs", num_envs, values))
        if mismatch := env.spec.mismatch(trained_on.spec):
            raise UsageError(f"with eval_env_kwargs = {options}, {mismatch}")
        return env

    def _make(
        self, env_id: EnvId, env_settings: EnvSettings, training: bool = False
    ) -> DeviceEnv | HostEnv:
        key = literals.identity([training, fields.flatten(env_settings)])
        if key not in self._envs:
            self._envs[key] = suites.make(env_id, env_settings, self.env_resources, training)
        return self._envs[key]


def idle_in_all(experiments: Sequence[Experiment], spared: Collection[str] = ()) -> list[str]:
    """A line for each of the user's settings that no plan would use, but for the `spared` ones."""
    everywhere = [
        name
        for name in experiments[0].idle
        if all(name in experiment.idle for experiment in experiments)
    ]
    return [experiments[0].idle[name] for name in everywhere if name not in spared]


def resolve_config(
    algo: str, env: Any, given: Values, env_resources: EnvResources | None = None
) -> Experiment:
    """The plan of a lone run without a file."""
    experiment = ConfigResolver(algo, env, env_resources=env_resources).experiment({}, given)
    ErrorCollector(experiment.mistakes + idle_in_all([experiment])).raise_if_any()
    return experiment


def rollout_bytes(spec: EnvSpec, num_envs: int, length: int) -> int:
    """The least that one member's rollout takes."""
    row = spaces.size_in_bytes(spec.observation)
    return num_envs * (length + 1) * math.prod(spec.agent_shape) * (row + _BYTES_BESIDE_OBS)


def _size(env: DeviceEnv | HostEnv, name: str, usual: int, chosen: Values) -> int:
    """A vector env, or one that is built already, has a size of its own."""
    size = env.size or usual
    if chosen.get(name) and size != usual:
        raise UsageError(f"{name} = {usual}, but this env is a fixed set of {size}. Leave it out.")
    return size


def _saved_for_exact_resume(asked: bool | None, mistakes: ErrorCollector) -> bool:
    if asked is False:
        mistakes.lines.append("exact_resume needs the replay buffer. Turn save_replay on.")
    return True


def _check_size(values: Values, iterations: int) -> None:
    num_envs, length = values["num_envs"], values["rollout_length"]
    sizes = f"num_envs * rollout_length = {num_envs} * {length}"
    if num_envs * length > _INT32_MAX:
        raise UsageError(f"{sizes} is above {_INT32_MAX:,}. Lower one of the two.")
    if iterations > _INT32_MAX:
        raise UsageError(
            f"steps = {values['steps']} is over {_INT32_MAX:,} iterations of {sizes} steps. "
            "Lower steps, or raise num_envs."
        )


def _fill_intervals(values: Values, batch: int, steps: int) -> None:
    if values["steps"] == math.inf:  # with a budget, `MemberGroup` spaces the rows
        values["log_every"] = values["log_every"] or max(batch, steps // 100)
    if values["stop_return"] is not None:
        values["eval_every"] = values["eval_every"] or max(batch, steps // 20)


def _unused(known: Mapping[str, Setting], values: Values, **facts: Any) -> dict[str, str]:
    """The settings that this run would not use, and what each needs."""
    facts |= {name: math.nan if _is_traced(value) else value for name, value in values.items()}
    return {n: s.needs.description for n, s in known.items() if s.needs and not s.needs.test(facts)}


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)
