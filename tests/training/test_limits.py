"""What is too large is refused before it is resolved or built, and leaves no env open."""

import resource

import pytest

import jaxrl
from jaxrl.envs.envpool import PoolEnv, Pools
from jaxrl.runtime import xla
from jaxrl.training.resolve import ConfigResolver
from tests import toys, trivial
from tests.support import train

as_built_in = trivial.as_built_in


def floats(count):
    return [(n + 1) / (count + 1) for n in range(count)]


@pytest.mark.parametrize(
    ("given", "message", "experiments"),
    [
        ({"seeds": "0:100000", "backend": "envpool"}, "num_envs .* 400,000 .* is 65,536", 1),
        ({"env": toys.Walk, "seeds": "0:5000", "workers": 1}, "workers .* 5,000 .* is 4,096", 1),
        ({"sweep": {"lr": floats(1000), "gamma": floats(1000)}}, "1,000,000 choices", 0),
        ({"sweep": {"lr": range(1, 10**6)}}, "at most 16,384 values", 1),
        ({"sweep": {"lr": floats(1000)}, "seeds": "0:1000"}, "1,000,000 members", 0),
        ({"sweep": {"critic_hidden": range(1, 2001)}}, "2,000 compiled programs", 0),
    ],
)
def test_a_population_past_a_limit_is_refused_before_it_is_resolved(
    given, message, experiments, monkeypatch
):
    made = []
    experiment = ConfigResolver.experiment
    monkeypatch.setattr(ConfigResolver, "experiment", lambda *x: made.append(x) or experiment(*x))
    with pytest.raises(jaxrl.UsageError, match=message):
        train(**given)
    assert len(made) == experiments


def test_a_limit_on_the_process_counts_as_its_memory(monkeypatch):
    limits = {resource.RLIMIT_AS: (10**9, 10**9)}
    monkeypatch.setattr(resource, "getrlimit", lambda x: limits.get(x, [resource.RLIM_INFINITY]))
    assert xla.host_memory() == 10**9


def test_a_buffer_that_cannot_fit_is_refused_before_any_env_is_built(monkeypatch):
    monkeypatch.setattr(xla, "device_memory", lambda: 1e9)
    monkeypatch.delattr(PoolEnv, "start")
    with pytest.raises(jaxrl.UsageError, match="the replay buffer takes"):
        train(algo="dqn", backend="envpool", buffer_size="100M")


@pytest.mark.parametrize("env_loop", ["compiled", "stepwise"])
def test_envs_that_were_built_while_compiling_are_closed_on_a_refusal(env_loop, monkeypatch):
    closed = []
    close = Pools.close
    monkeypatch.setattr(Pools, "close", lambda self: closed.append(close(self)))
    monkeypatch.setattr(xla, "footprint", lambda _: 10**15)
    with pytest.raises(jaxrl.UsageError, match="one step of this run takes"):
        trivial.train(backend="envpool", env_loop=env_loop)
    assert len(closed) == 1
