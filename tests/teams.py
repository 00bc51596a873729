"""One team with known answers, for gymnax and for PettingZoo.

Player n is paid n + 1 at each step that it takes, and dies at step `lives[n]`. It sees its own
number and the time.
"""

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

NAMES = ["ann", "bo", "cy"]


class OnDevice:
    possible_agents = NAMES

    def __init__(self, lives=(2, 4, 99), limit=6):
        self.lives, self.limit = np.array(lives), limit

    def observation_space(self):
        return spaces.Box(0, 99, (2,))

    def action_space(self):
        return spaces.Discrete(2)

    def reset(self, key, params):
        return self.observe(0), jnp.int32(0)

    def step(self, key, time, action, params):
        time += 1
        return (
            self.observe(time),
            time,
            jnp.arange(1, 4),
            time >= self.lives,
            time >= self.limit,
            {},
        )

    def observe(self, time):
        return jnp.stack([jnp.arange(3), jnp.full(3, time)], 1) / 4


class Parallel(ParallelEnv):
    """`joins` is the step at which each comes in. With `masks`, player n may only take n % 2."""

    possible_agents = NAMES
    metadata = {}  # noqa: RUF012

    def __init__(self, lives=(2, 4, 99), limit=6, joins=(0, 0, 0), masks=False, wide=None):
        self.lives, self.limit, self.joins = lives, limit, joins
        self.masks, self.wide = masks, wide

    def observation_space(self, agent):
        return spaces.Box(0, 99, (2 + (agent == self.wide),))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time, self.rng = 0, np.random.default_rng(seed)
        self.agents = [name for n, name in enumerate(NAMES) if not self.joins[n]]
        return self.each(self.observe), self.each(self.info)

    def step(self, actions):
        assert list(actions) == self.agents
        assert not self.masks or all(x == NAMES.index(name) % 2 for name, x in actions.items())
        self.time += 1
        self.agents = [x for n, x in enumerate(NAMES) if x in actions or self.joins[n] == self.time]
        dead, cut = self.each(lambda n: self.time >= self.lives[n]), self.time >= self.limit
        result = self.each(self.observe), self.each(lambda n: n + 1), dead, self.each(lambda _: cut)
        result += (self.each(self.info),)
        self.agents = [name for name in self.agents if not dead[name] and not cut]
        return result

    def each(self, function):
        return {name: function(NAMES.index(name)) for name in self.agents}

    def observe(self, n):
        return np.float32([n, self.time]) / 4

    def info(self, n):
        return {"action_mask": np.arange(2) == n % 2, "age": self.time}
