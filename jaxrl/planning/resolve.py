"""Turns what a user gave into a checked `Experiment`, before anything runs or is written.

A setting takes its value from the last of these sources that has one:

1. its declaration, with the default that the algorithm's class gives it;
2. the preset for the env, and then the `defaults` of the user's algorithm;
3. the changes to that preset which the user's settings call for, as `adjusts_preset` declares;
4. the policy of `init_from`, for the settings that shape a policy;
5. the run file;
6. the overrides: an algorithm instance's arguments, flags or keywords, and a point of a sweep.

`ConfigResolver._layer_sources` applies that order. The settings that depend on other things are
filled in afterwards: from the env, by the algorithm's `validate`, and for logs and evaluations.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

from jaxrl.algorithms.choice import AlgorithmChoice, ExtensionSettings
from jaxrl.algorithms.common.network_algorithm import NetworkAlgorithm
from jaxrl.algorithms.presets import EnvKind
from jaxrl.config import fields, literals, tables, trust
from jaxrl.config.fields import Setting, override
from jaxrl.config.schedules import SUFFIX
from jaxrl.config.tables import Values
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.algorithm import Algorithm, has_memory
from jaxrl.core.context import AlgorithmContext
from jaxrl.core.env import DeviceEnv, HostEnv
from jaxrl.envs import lookup, params
from jaxrl.envs.adapters import first_observations
from jaxrl.envs.env_settings import STACKS_ITSELF, EnvId, EnvSettings
from jaxrl.envs.workers.resources import EnvResources
from jaxrl.errors import ErrorCollector, UsageError
from jaxrl.networks.network_settings import has_large_images
from jaxrl.planning import budget, env_params, fixed_numbers, warm_start
from jaxrl.planning.env_params import RandomizationSettings
from jaxrl.planning.experiment import (
    Experiment,
    attach_data,
    checksum_settings,
    is_traced,
)
from jaxrl.planning.run_settings import MAX_EVAL_ENVS, LaunchSettings, OutputSettings, RunSettings
from jaxrl.policy.policy import Policy
from jaxrl.runtime import debugging, xla
from jaxrl.spaces import ceil_div, origins
from jaxrl.storage.config_file import Config

_INT32_MAX = 2**31 - 1  # The device counts iterations and a rollout's steps in int32.
_EVAL_EPISODES = 10
_CHOOSING_THE_ENV = ("backend", "wrapper", "atari_protocol")
# Run files, the command line and conditions give these names another meaning.
_RESERVED = ("algo", "env", "env_id", "file", "format_version", "help", "source", "trust")
_REPLACING_WRAPPERS = {
    "NormalizeObservation": "normalize_obs",
    "NormalizeReward": "normalize_reward",
}
_FACTS = ("spec", "family", "on_device", "is_recurrent")

COMMON_SETTINGS = fields.declared(
    RunSettings, EnvSettings, RandomizationSettings, ExtensionSettings
)
LAUNCH_SETTINGS = fields.declared(LaunchSettings, OutputSettings)


def known_settings(algo: AlgorithmChoice | str) -> dict[str, Setting]:
    """Returns all settings that a run of this algorithm can store, and refuses names that clash."""
    choice = _as_choice(algo)
    owners = dict.fromkeys([*COMMON_SETTINGS, *LAUNCH_SETTINGS, *_RESERVED, *_FACTS], "jaxrl")
    for owner, settings in choice.settings_by_owner():
        for name in sorted(settings.keys() & owners.keys()):
            raise UsageError(
                f"the setting {name} of {owner} clashes with one of {owners[name]}. Rename it."
            )
        owners |= dict.fromkeys(settings, owner)
    choice.check_defaults(COMMON_SETTINGS | LAUNCH_SETTINGS)
    return COMMON_SETTINGS | choice.settings


def with_code_loaded(choice: AlgorithmChoice, values: Values) -> Values:
    """Imports the code that the algorithm's settings name, such as an encoder or an optimiser."""
    named = (name for name in choice.settings if isinstance(values.get(name), ObjectRef))
    return values | {name: values[name].loaded() for name in named}


def validated(algorithm: Algorithm) -> Algorithm:
    """Returns `algorithm.validate()`, and refuses an override that skips that of its base class."""
    result = algorithm.validate()
    is_complete = type(result) is type(algorithm)
    if is_complete and isinstance(result, NetworkAlgorithm):
        is_complete = result.network_settings.encoder is not None
    if not is_complete:
        raise UsageError(f"{type(algorithm).__name__}.validate must return super().validate().")
    return result


class ConfigResolver:
    """Makes experiments of one algorithm on one env. Those with equal env settings share their env.

    Args:
        algo: The algorithm and its extensions, or a built-in algorithm's name.
        env: The env, in any form that `train` takes.
        same_env: Whether the settings of a run file were written for this env.
        start: The policy of `init_from`.
        env_resources: What the run's Python envs share, and what closes them.
        debug: The launch setting of that name.
    """

    def __init__(
        self,
        algo: AlgorithmChoice | str,
        env: Any,
        same_env: bool = True,
        start: Policy | None = None,
        env_resources: EnvResources | None = None,
        debug: bool = False,
    ) -> None:
        self._debugging = debugging.Mode.of(debug)
        self._choice = _as_choice(algo)
        self._env = lookup.read(env)
        self._start = start
        self.same_env = same_env
        self.env_resources = env_resources or EnvResources(0)
        self.declarations = known_settings(self._choice)
        self._ids: dict[str, EnvId] = {}
        self._envs: dict[str, DeviceEnv | HostEnv] = {}
        self._load_data = functools.cache(lambda source, spec: source.load(spec))
        if start:
            warm_start.check_algorithm(start, self._choice)

    def experiment(self, file_settings: Values, overrides: Values) -> Experiment:
        """Returns the experiment of a run file's parsed settings, and of those that override them.

        An error is raised only if it leaves nothing to check further. All others are in the
        result's `errors`.
        """
        declarations = self.declarations
        errors = ErrorCollector()
        if not self.same_env:
            file_settings = _for_another_env(declarations, file_settings)
        user_settings = override(declarations, file_settings, overrides)
        env_id = self._find_env(user_settings)
        inherited = warm_start.inherited(self._start, declarations) if self._start else {}

        # The env comes first, since the preset depends on whether it has images. What a preset says
        # about the env itself does not.
        _, values = self._layer_sources(env_id, inherited, user_settings, pixels=False)
        env_settings = fields.build(EnvSettings, values)
        env = self._make_env(env_id, env_settings, training=True)
        self._choice.check_spaces(env.spec)
        env_settings = _with_origins(env_settings, env)
        pixels = has_large_images(env.spec.observation)
        preset, values = self._layer_sources(env_id, inherited, user_settings, pixels)

        values |= _normalizers_for_wrappers(env, declarations, inherited | user_settings)
        values |= _settings_of_env(env, env_id, env_settings, user_settings)
        iterations = _count_iterations(values)
        algorithm, values, data_checksum = self._build_algorithm(env, values, iterations, errors)
        values |= _intervals(values, preset["steps"])
        values |= _evaluation_sizes(values, overrides)
        with errors.noted():
            algorithm = env_params.planned(algorithm, env, values)
            self.env_resources.notices += env_params.notices(algorithm, env, values)
        values |= env_params.untraced(values)
        eval_env = None
        eval_env_params = {}
        if values["eval_every"]:
            with errors.noted():
                eval_env, values["eval_envs"] = self._make_eval_env(
                    env_id, env_settings, env, values
                )
                if not errors.lines:
                    eval_env_params = env_params.for_evaluation(algorithm, eval_env, values)
        if self._start:
            valid_algorithm = None if errors.lines else algorithm
            errors.lines += warm_start.mismatches(self._start, inherited, values, valid_algorithm)

        facts = {
            "spec": env.spec,
            "family": env_id.family,
            "on_device": isinstance(env, DeviceEnv),
            "is_recurrent": bool(errors.lines) or has_memory(algorithm.actor),
        }
        used, messages = self._split_unused(env_id, values, file_settings, overrides, facts)
        errors.lines += budget.errors(declarations, used)
        return Experiment(
            config=Config(self._choice.algorithm.name, self._env.name, used),
            declarations=declarations,
            preset=preset,
            run=fields.build(RunSettings, values),
            choice=self._choice,
            source=self._env,
            env_id=env_id,
            env=env,
            eval_env=eval_env,
            eval_env_params=eval_env_params,
            algorithm=algorithm,
            data_checksum=data_checksum,
            iterations=iterations,
            unused=messages,
            errors=errors.lines,
        )

    def _layer_sources(
        self, env_id: EnvId, inherited: Values, user_settings: Values, pixels: bool
    ) -> tuple[Values, Values]:
        """Returns the value of every setting as the preset has it, and as the run does."""
        declarations = self.declarations
        wrapped = fields.chosen_options(self._choice.algorithm_class, user_settings)
        defaults = {
            name: x.default for name, x in (declarations | fields.declared(*wrapped)).items()
        }
        # A wrapper may change the units of any env. Atari's protocol sets its own.
        may_have_any_units = env_id.family == "custom" or bool(user_settings.get("wrapper"))
        kind = EnvKind(
            env_id.family, env_id.id, pixels, may_have_any_units and env_id.family != "atari"
        )
        preset = self._choice.tuned(declarations, user_settings, kind)
        adjustments = _preset_adjustments(declarations, preset, user_settings)
        values = defaults | override(declarations, preset | adjustments | inherited, user_settings)
        return defaults | preset, values | {"backend": env_id.backend}

    def _build_algorithm(
        self, env: DeviceEnv | HostEnv, values: Values, iterations: int, errors: ErrorCollector
    ) -> tuple[Algorithm, Values, str | None]:
        """Returns the algorithm, the settings as it has completed them, and its data's checksum."""
        context = AlgorithmContext(
            env.spec,
            xla.platform(),
            values["num_envs"],
            math.inf if values["steps"] == math.inf else float(iterations),
            frames=values["frame_stack"] or 1,
            goal_reward=env.goal_reward,
            clip_rewards=values["clip_rewards"],
            debugging=self._debugging,
        )
        if values["exact_resume"] and values.get("save_replay") is False:
            errors.lines.append("exact_resume needs the replay buffer. Turn save_replay on.")
        with errors.noted():
            values = with_code_loaded(self._choice, values)
        algorithm = self._choice.build(values, context)
        data = None
        with errors.noted():
            algorithm, data = attach_data(algorithm, lambda x: self._load_data(x, env.spec))
        with errors.noted():
            self._choice.check_extensions(algorithm)
            algorithm = validated(algorithm)
            if not errors.lines:
                fixed_numbers.check_unscheduled(algorithm)
        values = values | {n: x for n, x in fields.flatten(algorithm).items() if x is not None}
        if data:
            checksums = checksum_settings(self.declarations).values()
            values |= dict.fromkeys(checksums, data.checksum)
            self.env_resources.notices.append(data.description)
        return algorithm, values, data and data.checksum

    def _split_unused(
        self, env_id: EnvId, values: Values, file_settings: Values, overrides: Values, facts: Values
    ) -> tuple[Values, dict[str, str]]:
        """Returns the settings to store, and a message for each unused one that the user set."""
        declarations = self.declarations
        user_settings = override(declarations, file_settings, overrides)
        unmet = _unmet_conditions(declarations, values, facts)
        # A run file's setting is no error if only an override makes it unused.
        file_is_recurrent = any(map(file_settings.get, ("core", "network", "communication")))
        file_facts = facts | {"is_recurrent": facts["is_recurrent"] or file_is_recurrent}
        unmet_in_file = _unmet_conditions(declarations, values | file_settings, file_facts)
        file_errors = unmet_in_file.keys() & file_settings.keys() & user_settings.keys()
        if not self.same_env or file_settings.get("backend", env_id.backend) != env_id.backend:
            file_errors.clear()
        if overrides.get("init_from"):
            file_errors.discard("log_std_init")
        shown = values | user_settings
        messages = {
            name: f"{name} = {shown[name]!r} would have no effect: it needs {condition}."
            for name, condition in unmet.items()
            if name in overrides or name in file_errors
        }
        used = {
            name: values[name]
            for name, declared in declarations.items()
            if name not in unmet
            and not (declared.stored_if_set and values[name] == declared.default)
        }
        return used, messages

    def _find_env(self, user_settings: Values) -> EnvId:
        """Looks up the env, once for all members whose settings must lead to the same one."""
        names = [sorted(user_settings.get(name, ())) for name in trust.OPTIONS]
        key = repr([names, "workers" in user_settings, *map(user_settings.get, _CHOOSING_THE_ENV)])
        if key not in self._ids:
            self._ids[key] = lookup.choose(self._env, user_settings)
        return self._ids[key]

    def _make_env(
        self, env_id: EnvId, env_settings: EnvSettings, training: bool = False
    ) -> DeviceEnv | HostEnv:
        # The parameters are data, so that members which differ in them share an env and a program.
        env_settings = dataclasses.replace(env_settings, env_params={})
        key = literals.identity([training, fields.flatten(env_settings)])
        if key not in self._envs:
            self._envs[key] = lookup.make(env_id, env_settings, self.env_resources, training)
        return self._envs[key]

    def _make_eval_env(
        self, env_id: EnvId, env_settings: EnvSettings, train_env: Any, values: Values
    ) -> tuple[DeviceEnv | HostEnv, int]:
        """Returns the env for evaluations, and how many copies of it run at once."""
        episodes = values["eval_episodes"]
        is_ready = getattr(train_env, "is_ready", False)
        is_stepwise = isinstance(train_env, HostEnv) and train_env.env_loop == "stepwise"
        may_open_once = is_stepwise and env_settings.may_open_once(env_id)
        obstacle = _obstacle_to_sharing_envs(values, train_env)
        if (is_ready or may_open_once) and not obstacle:
            self.env_resources.notices.append(
                "evaluation takes turns with training on the same env, and so cuts a training "
                "episode short" + ("" if is_ready else "; --eval-envs 2 or more opens others")
            )
            return train_env, values["num_envs"]
        if is_ready:
            raise UsageError(
                f"with {obstacle}, evaluation needs envs of its own, and this one is built "
                "already. Give a class or a function that makes it."
            )
        num_envs = values["eval_envs"] or min(episodes, MAX_EVAL_ENVS)
        if num_envs > episodes and not train_env.size:
            raise UsageError(
                f"eval_envs = {num_envs} is more than eval_episodes = {episodes}, so some would "
                "have no episode to run. Lower the first, or raise the second."
            )
        options = values["eval_env_kwargs"]
        settings = env_settings.for_evaluation(num_envs, options, values["eval_reset_options"])
        try:
            env = self._make_env(env_id, settings)
        except UsageError as error:
            if options:
                raise UsageError(f"with eval_env_kwargs = {options}, {error}") from None
            cause = f"with {obstacle}, " if may_open_once else ""
            raise UsageError(f"{cause}evaluation opens envs of its own: {error}") from None
        num_envs = _count_envs(env, "eval_envs", num_envs, values)
        mismatch = env.spec.mismatch(train_env.spec)
        if mismatch:
            raise UsageError(f"with eval_env_kwargs = {options}, {mismatch}")
        return env, num_envs


def _as_choice(algo: AlgorithmChoice | str) -> AlgorithmChoice:
    return algo if isinstance(algo, AlgorithmChoice) else AlgorithmChoice.load(algo)


def _for_another_env(declarations: Mapping[str, Setting], file_settings: Values) -> Values:
    """Drops the settings of a run file that hold only for the env that it names."""
    general = {name: x for name, x in file_settings.items() if not declarations[name].env_specific}
    return general if general.get("workers") else tables.without(general, "workers")


def _preset_adjustments(
    declarations: Mapping[str, Setting], preset: Values, user_settings: Values
) -> Values:
    """Returns the changes to a preset that the user's settings call for."""
    changes: Values = {}
    if user_settings.get("steps") == math.inf:
        # A setting that changes by default, as exploration does, is of no use as a constant.
        followers = budget.dependent_schedules(preset)
        changes |= {
            name: "constant" for name in followers if declarations[name].default == "constant"
        }
    for name, value in user_settings.items():
        adjust = declarations[name].adjusts_preset
        if adjust and value:
            changes |= {n: x for n, x in adjust(user_settings).items() if n in declarations}
    return changes


def _with_origins(env_settings: EnvSettings, env: DeviceEnv | HostEnv) -> EnvSettings:
    """Adds the offsets that a new env has found for its 64-bit observations."""
    raw = env.spec.preprocessor.raw
    if not first_observations.are_needed(raw, env_settings.view, training=True):
        return env_settings
    view = dataclasses.replace(env_settings.view, origins=origins.as_setting(raw))
    return dataclasses.replace(env_settings, view=view)


def _settings_of_env(
    env: DeviceEnv | HostEnv, env_id: EnvId, env_settings: EnvSettings, user_settings: Values
) -> Values:
    """Returns the settings whose values are known only once the env has been built."""
    found: Values = {
        "origins": env_settings.view.origins,
        "num_envs": _count_envs(env, "num_envs", env_settings.num_envs, user_settings),
    }
    if env_id.family in STACKS_ITSELF:
        found["frame_stack"] = env_settings.view.frames(env_id)
    if not isinstance(env, DeviceEnv):
        found["env_groups"] = env.groups
    return found


def _normalizers_for_wrappers(
    env: object, declarations: Mapping[str, Setting], user_settings: Values
) -> Values:
    """Turns on the algorithm's normalisers where they replace an env's normalising wrappers."""
    turned_on = {}
    for wrapper in getattr(env, "replaced_wrappers", ()):
        name = _REPLACING_WRAPPERS[wrapper]
        if name == "normalize_reward" and "expert" in declarations:  # It ignores the env's rewards.
            continue
        if name not in declarations or user_settings.get(name) is False:
            obstacle = (
                "it is false" if name in declarations else "the algorithm has no such setting"
            )
            raise UsageError(
                f"a policy cannot store the statistics of the env's {wrapper}, so {name} must do "
                f"its work, but {obstacle}. Leave the wrapper out, or train with {name} on."
            )
        turned_on[name] = True
    return turned_on


def _count_envs(env: DeviceEnv | HostEnv, name: str, requested: int, user_settings: Values) -> int:
    """Returns the number of envs, which is fixed for a vector env or one that is built."""
    size = env.size or requested
    if user_settings.get(name) and size != requested:
        raise UsageError(
            f"{name} = {requested}, but this env is a fixed set of {size}. Leave it out."
        )
    return size


def _obstacle_to_sharing_envs(values: Values, env: DeviceEnv | HostEnv) -> str | None:
    """Returns the setting, if any, that keeps evaluation from taking turns on the training envs."""
    for name in ("eval_env_kwargs", "eval_reset_options"):
        if values[name]:
            return f"{name} = {values[name]}"
    for name in values["eval_env_params"]:
        if name not in params.defaults(env, values["env_params"]):
            return f"eval_env_params for {name}, which has no value in env_params to go back to"
    if values["eval_envs"] not in (None, values["num_envs"]):
        return f"eval_envs = {values['eval_envs']}"
    return "exact_resume" if values["exact_resume"] else None


def _count_iterations(values: Values) -> int:
    steps = values["num_envs"] * values["rollout_length"]
    sizes = f"num_envs * rollout_length = {values['num_envs']} * {values['rollout_length']}"
    if steps > _INT32_MAX:
        raise UsageError(f"{sizes} is above {_INT32_MAX:,}. Lower one of the two.")
    if values["steps"] == math.inf:
        return _INT32_MAX
    iterations = ceil_div(values["steps"], steps)
    if iterations > _INT32_MAX:
        raise UsageError(
            f"steps = {values['steps']} is over {_INT32_MAX:,} iterations of {sizes} steps. "
            "Lower steps, or raise num_envs."
        )
    return iterations


def _intervals(values: Values, preset_steps: int) -> Values:
    """Returns how often to log and evaluate. An endless run goes by the preset's budget."""
    per_iteration = values["num_envs"] * values["rollout_length"]
    steps, log_every, eval_every = values["steps"], values["log_every"], values["eval_every"]
    if steps == math.inf:  # With a budget, the trainer spaces the rows of the logs.
        steps = preset_steps
        log_every = log_every or max(per_iteration, steps // 100)
    if values["stop_return"] is not None:
        eval_every = eval_every or max(per_iteration, steps // 20)
    return {"log_every": log_every, "eval_every": eval_every}


def _evaluation_sizes(values: Values, overrides: Values) -> Values:
    """Returns an evaluation's episodes, and lowers a run file's `eval_envs` to fit an override."""
    num_envs, episodes = values["eval_envs"], values["eval_episodes"]
    if num_envs and "eval_envs" not in overrides and overrides.get("eval_episodes"):
        num_envs = min(num_envs, episodes)
    if values["eval_every"]:
        episodes = episodes or max(_EVAL_EPISODES, num_envs or 0)
    return {"eval_envs": num_envs, "eval_episodes": episodes}


def _unmet_conditions(
    declarations: Mapping[str, Setting], values: Values, facts: Values
) -> dict[str, str]:
    """Returns what each unused setting would need. `facts` are those that a `Condition` lists."""
    seen = facts | {name: math.nan if is_traced(x) else x for name, x in values.items()}
    unmet = {
        name: declared.condition.description
        for name, declared in declarations.items()
        if declared.condition and not declared.condition.test(seen)
    }
    for name, declared in declarations.items():
        # An optional setting must be set for its schedule to apply, so it still has a use.
        if isinstance(values.get(name + SUFFIX), ObjectRef) and not declared.optional:
            unmet.setdefault(name, f"{name}{SUFFIX} to be text, since a function gives the value")
    return unmet
