"""Plays an exported file as a user's program does, with only NumPy and onnxruntime."""

import numpy as np
import onnxruntime

TYPES = {"float": "float32"}


class Player:
    def __init__(self, file):
        self.session = onnxruntime.InferenceSession(str(file))
        self.types = {x.name: x.type[7:-1] for x in self.session.get_inputs()}
        inputs = self.session.get_inputs()
        self.state = {x.name: np.zeros(x.shape[1:]) for x in inputs if x.name.startswith("state")}

    def __call__(self, obs, first=False, **others):
        """Acts for one env."""
        given = {f"obs.{k}": x for k, x in obs.items()} if isinstance(obs, dict) else {"obs": obs}
        given |= self.state | others | {"first": first}
        feed = {n: np.array([given[n]], TYPES.get(kind, kind)) for n, kind in self.types.items()}
        names = [x.name for x in self.session.get_outputs()]
        results = {n: x[0] for n, x in zip(names, self.session.run(None, feed), strict=True)}
        self.state = {name: results.pop(f"next_{name}") for name in self.state}
        return results.get("action", {n.removeprefix("action."): x for n, x in results.items()})


def returns_of(act, env, episodes, seed=0):
    """`act` takes the observation, whether it is a first one, and any mask or live players."""
    returns = []
    for episode in range(episodes):
        obs, info = env.reset(seed=None if episode else seed)
        total, first, done = 0.0, True, False
        while not done:
            others = {"alive": info["alive"]} if "alive" in info else {}
            if env.has_wrapper_attr("action_masks"):
                others["mask"] = env.get_wrapper_attr("action_masks")()
            obs, reward, terminated, truncated, info = env.step(act(obs, first, **others))
            total, first, done = total + reward, info.get("first", False), terminated or truncated
        returns.append(total)
    return returns
