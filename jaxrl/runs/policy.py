"""A trained policy, and the description from which its network is built."""

import functools
import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import foreign, settings, spaces, xla
from jaxrl.agents import agent_class
from jaxrl.errors import UsageError
from jaxrl.imports import Code
from jaxrl.preprocessing import MASK
from jaxrl.runs import config
from jaxrl.runs.acting import Actor, Seen
from jaxrl.runs.trust import Trusted
from jaxrl.settings import Values
from jaxrl.spaces import Discrete, Leaf, Space
from jaxrl.spec import EnvSpec
from jaxrl.types import Agent, Job, PyTree, acting_shapes


def describe(algo: str, env: str, values: Values, spec: EnvSpec) -> str:
    """JSON from which the network can be built again, and the env found."""
    stored = config.to_json(values)
    described = {"algo": algo, "env": env, "settings": stored, "spec": spec.to_json()}
    return json.dumps(described, sort_keys=True, default=repr)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """Acts on raw observations, one or a batch. It is a pytree, and works under `jit`.

    `carry` is what `step` last returned, and `mask` says which actions are allowed, for a policy
    whose env gave that beside the observation.
    """

    params: PyTree
    _description: str = field(metadata={"static": True})
    _trusted: Trusted = field(default=Trusted(), metadata={"static": True})

    def act(self, obs: Any, key: Array | None = None, *, mask: Any = None) -> Any:
        """The most likely action, or one sampled with `key`, as the env takes it."""
        action, carry = self.step(obs, None, key, mask=mask)
        if carry:
            warnings.warn(
                "this policy remembers earlier steps, and act() takes each as an episode's "
                "first. Use `action, carry = policy.step(obs, carry)`.",
                stacklevel=2,
            )
        return action

    def step(
        self,
        obs: Any,
        carry: PyTree = None,
        key: Array | None = None,
        *,
        mask: Any = None,
        first: Any = False,
    ) -> tuple[Any, PyTree]:
        """The action and the next carry. `carry=None` starts an episode.

        In a batch, `first` says for each env whether it starts one.
        """
        return _step(self, self._seen(obs, mask, first), carry, key)

    def value(self, obs: Any, carry: PyTree = None, *, mask: Any = None) -> Array:
        """The expected discounted return, in the env's reward units (clipped, if rewards were).

        Without a `mask`, DQN and ACER allow every action. GAIL's value is in its own rewards.
        """
        if not getattr(agent_of(self), "has_critic", True):
            raise UsageError("this policy was cloned, and has learnt no values.")
        return _mapped(self, "value", self._seen(obs, mask, for_critic=True), carry)

    def probabilities(self, obs: Any, carry: PyTree = None, *, mask: Any = None) -> Array:
        """The chance of each discrete action, along a last axis, from the lowest action up."""
        if not isinstance(space := agent_of(self).job.spec.action, Discrete):
            kind = "continuous" if spaces.boxes(space) else "in several parts"
            raise UsageError(f"the actions are {kind}. log_prob(obs, action) gives a density.")
        return _mapped(self, "probabilities", self._seen(obs, mask), carry)

    def log_prob(self, obs: Any, action: Any, carry: PyTree = None, *, mask: Any = None) -> Array:
        """The log of an action's chance, or for a continuous one of its density before clipping."""
        seen, space = self._seen(obs, mask), agent_of(self).job.spec.action
        parts = _parts(space, action, "action")
        for (path, leaf), x in zip(spaces.leaves(space).items(), parts, strict=True):
            if x.shape != (needed := seen.first.shape + leaf.shape):
                raise UsageError(
                    f"{foreign.where('action', path)} has shape {x.shape}, but observations of "
                    f"shape {jax.tree.leaves(seen.obs)[0].shape} need {needed}."
                )
        return _mapped(self, "log_prob", seen, carry, spaces.assemble(space, parts))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.safetensors` file for `jaxrl.load`."""
        from jaxrl.runs import files, policy_file  # which imports this module

        path, like = Path(path), files.named(acting_shapes(agent_of(self)))
        files.check_target("path", path, (".safetensors",))
        if any(np.shape(x) != like[name].shape for name, x in files.named(self.params).items()):
            raise UsageError("this is a batch of policies. Pick one with jax.tree.map first.")
        stack = policy_file.Stack([0], jax.tree.map(lambda x: np.asarray(x)[None], self.params))
        path.parent.mkdir(parents=True, exist_ok=True)
        policy_file.save(path, [stack], [self._description], 0)

    def __repr__(self) -> str:
        described = description_of(self)
        return f"Policy({described['algo']} on {described['env']})"

    def _seen(self, obs: Any, mask: Any, first: Any = False, for_critic: bool = False) -> Seen:
        """Checks the arguments. The actor does without what only the critic sees."""
        spec = agent_of(self).job.spec
        raw = spec.steps.raw
        leaves = spaces.leaves(raw)
        spared = [] if for_critic else [path for path in leaves if spec.seen_by(path) == "critic"]
        parts = dict(zip(leaves, _parts(raw, obs, "observation", spared), strict=True))
        batches = {_batch(leaves[path], x, path) for path, x in parts.items() if x is not None}
        if len(batches) > 1:
            raise UsageError(f"the observation's parts are batches of several shapes: {batches}.")
        (batch,) = batches
        filled = (
            jnp.zeros(batch + leaf.shape, leaf.dtype) if x is None else x
            for leaf, x in zip(leaves.values(), parts.values(), strict=True)
        )
        if np.shape(first) not in ((), batch):
            raise UsageError(f"first has shape {np.shape(first)}, but the batch has {batch}.")
        starts = np.full(batch, first) if isinstance(first, bool) else jnp.full(batch, first, bool)
        return Seen(spaces.assemble(raw, filled), _mask(spec, mask, batch, for_critic), starts)


def description_of(policy: Policy) -> dict[str, Any]:
    return json.loads(policy._description)


def agent_of(policy: Policy) -> Agent:
    return _agent(policy._description, policy._trusted.modules)


def agent_settings(described: Mapping[str, Any]) -> Values:
    """It imports nothing."""
    stored, known = described["settings"], settings.declared(agent_class(described["algo"]))
    return {name: own.parse(stored[name]) for name, own in known.items() if name in stored}


@functools.lru_cache(maxsize=32)
def _agent(description: str, modules: tuple[Code, ...]) -> Agent:
    described, loaded = json.loads(description), {code.name: code for code in modules}
    values = agent_settings(described)
    values |= {name: loaded[x.name] for name, x in values.items() if isinstance(x, Code)}
    job = Job(EnvSpec.from_json(described["spec"]), xla.platform())
    return settings.build(agent_class(described["algo"]), values, job=job)


def _parts(space: Space, value: Any, what: str, spared: Any = (), path: str = "") -> list[Any]:
    """In the order of the leaves, with None for those that are `spared`."""
    paths = spaces.leaves(space, path)
    if all(own in spared for own in paths):
        return [None] * len(paths)
    if isinstance(space, Leaf):
        try:
            return [jnp.asarray(value)]
        except (TypeError, ValueError):
            where = foreign.where(what, path)
            raise UsageError(f"{where} is {value!r:.200}, and not an array of numbers.") from None
    found = []
    for key, part in spaces.children(space).items():
        has = key in value if isinstance(value, Mapping) else False
        has |= isinstance(value, tuple | list) and isinstance(key, int) and key < len(value)
        below = spaces.joined(path, key)
        if not has and not all(own in spared for own in spaces.leaves(part, below)):
            raise UsageError(f"the {what} lacks {below!r}. It needs: {', '.join(paths)}.")
        found += _parts(part, value[key] if has else None, what, spared, below)
    return found


def _batch(leaf: Leaf, x: Array, path: str) -> tuple[int, ...]:
    axes, what = x.ndim - len(leaf.shape), foreign.where("observation", path)
    if axes < 0 or x.shape[axes:] != leaf.shape:
        raise UsageError(
            f"{what} has shape {x.shape}, but this policy takes {leaf.shape} or a batch of that."
        )
    if leaf.dtype == "uint8" and x.dtype.kind not in "iu":
        raise UsageError(
            f"{what} is {x.dtype}, but this policy takes raw uint8 pixels and scales them itself."
        )
    return x.shape[:axes]


def _mask(spec: EnvSpec, mask: Any, batch: tuple[int, ...], spared: bool) -> Array | None:
    if spec.mask != "beside":
        if mask is not None:
            why = f"reads the observation's {MASK}" if spec.mask else "was trained without masks"
            raise UsageError(f"mask would have no effect: this policy {why}.")
        return None
    shape = (*batch, spaces.choices(spec.action))
    if spared and mask is None:
        return jnp.ones(shape, bool)
    if mask is None or np.shape(mask) not in (shape, shape[-1:]):
        raise UsageError(
            f"this policy was trained with action masks, so it needs a mask of shape {shape}, such "
            "as mask=env.action_masks()."
        )
    return jnp.broadcast_to(jnp.asarray(mask) != 0, shape)


def _over_batch(policy: Policy, function: Any, seen: Seen, *others: PyTree) -> Any:
    """Applies `function(actor, seen, *others)` over the batch axes."""
    raw = agent_of(policy).job.spec.steps.raw
    seen = seen._replace(obs=spaces.apply(lambda leaf, x: x.astype(leaf.dtype), raw, seen.obs))
    batch = seen.first.shape
    if any(x.shape[: len(batch)] != batch for x in jax.tree.leaves(others)):
        raise UsageError(f"the carry is not one of a batch of shape {batch}. Start with None.")
    mapped = functools.partial(function, Actor(agent_of(policy), policy.params))
    for _ in batch:
        mapped = jax.vmap(mapped)
    return mapped(seen, *others)


@jax.jit
def _step(policy: Policy, seen: Seen, carry: PyTree, key: Array | None) -> tuple[Any, PyTree]:
    keys = jax.random.split(jax.random.key(0) if key is None else key, seen.first.shape)
    return _over_batch(policy, functools.partial(Actor.step, greedy=key is None), seen, carry, keys)


@functools.partial(jax.jit, static_argnums=1)
def _mapped(policy: Policy, method: str, seen: Seen, *others: PyTree) -> Any:
    return _over_batch(policy, getattr(Actor, method), seen, *others)
