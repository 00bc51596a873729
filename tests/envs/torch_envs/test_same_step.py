"""A batch in Isaac Lab's style, which resets itself and overwrites its tensors."""

import gymnasium
import numpy as np
import pytest

from jaxrl.envs import lookup
from jaxrl.envs.env_settings import EnvSettings

torch = pytest.importorskip("torch")


class Clocks:
    """Env 0 terminates after 2 steps, and env 1 is truncated after 3. The action is the reward."""

    is_vector_env, device, num_envs = True, "cpu", 2
    single_observation_space = gymnasium.spaces.Dict(policy=gymnasium.spaces.Box(0, 9, (1,)))
    single_action_space = gymnasium.spaces.Box(-9, 9, (1,))
    unwrapped = property(lambda self: self)

    def __init__(self, gives_final_obs):
        self.gives_final_obs = gives_final_obs
        self.time = torch.zeros(2, 1)

    def reset(self):
        return {"policy": self.time.zero_()}, {}

    def step(self, action):
        self.time += 1
        ended = self.time[:, 0] >= torch.tensor([2, 3])
        extras = {"final_obs": {"policy": self.time.clone()}} if self.gives_final_obs else {}
        self.time[ended] = 0
        is_first = torch.tensor([True, False])
        return {"policy": self.time}, action[:, 0], ended & is_first, ended & ~is_first, extras


@pytest.mark.parametrize(
    ("gives_final_obs", "seen"),
    [
        (True, [[1, 2, 1, 2, 1, 2], [1, 2, 3, 1, 2, 3]]),
        (False, [[1, 1, 1, 1, 1, 1], [1, 2, 2, 1, 2, 2]]),
    ],
)
def test_an_episode_ends_on_its_own_observation_and_never_on_the_next_ones(gives_final_obs, seen):
    found = lookup.find(Clocks(gives_final_obs))
    envs = lookup.make(found, EnvSettings(num_envs=2)).start(np.zeros((1, 2, 2), np.uint32))
    steps = []
    for _ in range(6):
        envs.send(0, np.full((2, 1), 5, np.float32))
        steps.append(envs.recv(0))

    def by_env(read):
        return np.transpose([read(step) for step in steps]).tolist()

    assert by_env(lambda x: x.obs["policy"][:, 0]) == seen
    assert by_env(lambda x: x.terminated) == [[0, 1, 0, 1, 0, 1], [0] * 6]
    assert by_env(lambda x: x.truncated) == [[0] * 6, [0, 0, 1, 0, 0, 1]]
    assert by_env(lambda x: x.reward) == [[5, 5, 0, 5, 0, 5], [5, 5, 5, 0, 5, 5]]
