"""Times the calls of a policy, in the same way for jaxrl and for a peer.

python acting.py act|evaluate RUN_FOLDER ENV    # times jaxrl, and prints one line of JSON
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import envpool

_SECONDS = 2.0
_EPISODES = 1024


def rate(act: Callable[[Any], Any], env: str) -> dict[str, float]:
    """Returns the calls per second on random observations of an env, and the first call's time."""
    space = envpool.make_spec(env).gymnasium_observation_space
    space.seed(0)
    observations = [space.sample() for _ in range(100)]
    began = time.perf_counter()
    act(observations[0])
    first, began, calls = time.perf_counter() - began, time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < _SECONDS:
        calls += len([act(obs) for obs in observations])
    return {"steps_per_second": calls / seconds, "compile_seconds": first}


def evaluation_rate(evaluate: Callable[[int], Any], env: str) -> dict[str, float]:
    """Returns the steps per second of a whole evaluation, in an env that never ends early."""
    steps = _EPISODES * envpool.make_spec(env).config.max_episode_steps
    began = time.perf_counter()
    evaluate(_EPISODES)
    return {"steps_per_second": steps / (time.perf_counter() - began), "compile_seconds": 0.0}


if __name__ == "__main__":
    import jaxrl

    call, run, env = sys.argv[1:]
    policy = jaxrl.load(run)
    if call == "act":
        result = rate(policy.act, env)
    else:
        result = evaluation_rate(lambda episodes: jaxrl.evaluate(policy, episodes=episodes), env)
    print(json.dumps(result))
