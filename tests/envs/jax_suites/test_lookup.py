"""The extras' ids, errors and presets, none of which needs their libraries."""

import itertools
import sys

import pytest

import jaxrl
from jaxrl.algorithms import ALGORITHMS, presets
from jaxrl.cli import main
from jaxrl.envs import jax_suites, lookup, registry
from jaxrl.errors import UsageError
from tests.support import python

EXAMPLES = {
    "playground": "CheetahRun",
    "brax": "ant",
    "craftax": "Craftax-Classic-Symbolic-v1",
    "jumanji": "Snake-v1",
    "navix": "Navix-DoorKey-5x5-v0",
    "jaxmarl": "MPE_simple_spread_v3",
}


@pytest.fixture
def not_installed(monkeypatch):
    for library in jax_suites.LIBRARIES.values():
        monkeypatch.setitem(sys.modules, library, None)


@pytest.mark.usefixtures("not_installed")
@pytest.mark.parametrize(("suite", "env_id"), EXAMPLES.items())
def test_a_missing_extra_gives_its_install_command(suite, env_id, tmp_path):
    with pytest.raises(UsageError, match=rf"needs the extra {suite}: pip install '\.\[{suite}\]'"):
        jaxrl.train("ppo", env_id, backend=suite, out="run")
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("not_installed")
def test_a_typo_gives_the_nearest_ids_and_back_ends():
    with pytest.raises(UsageError, match=r"in playground\. Did you mean CheetahRun"):
        lookup.find("CheetaRun", "playground")
    with pytest.raises(UsageError, match="Did you mean Navix-DoorKey-5x5-v0"):
        lookup.find("Navix-Doorkey-5x5")
    with pytest.raises(UsageError, match="Did you mean jumanji"):
        lookup.find("Snake-v1", "jumanj")


@pytest.mark.usefixtures("not_installed")
def test_envs_lists_an_absent_suite_only_when_it_is_named(capsys):
    assert not lookup.search("Navix")
    main(["envs", "--backend", "brax"])
    assert "walker2d" in capsys.readouterr().out


def test_an_id_that_envpool_has_too_stays_with_envpool():
    shared = set(registry.load("envpool").ids()) & jax_suites.known_ids("jumanji").keys()
    assert "Snake-v1" in shared
    assert {lookup.find(env_id).backend for env_id in shared} == {"envpool"}
    assert lookup.find("Snake-v1").family != lookup.find("Snake-v1", "jumanji").family


@pytest.mark.parametrize("name", ["mine", "brax"])
def test_an_outside_suite_keeps_its_ids_and_its_name(name, monkeypatch):
    class Mine(jaxrl.EnvSuite):
        def ids(self):
            return ["ant"]

        def make(self, env_id, options, context):
            raise NotImplementedError

    Mine.name = name
    monkeypatch.setattr(registry, "_registered", {})
    jaxrl.register_suite(Mine)
    assert isinstance(registry.load(lookup.find("ant").backend), Mine)


def test_no_two_extras_share_an_id():
    ids = list(itertools.chain(*map(jax_suites.known_ids, jax_suites.LIBRARIES)))
    assert len(ids) == len(set(ids)) > 200


def test_finding_and_listing_ids_imports_no_suite():
    script = """
import sys
from jaxrl.envs import jax_suites
from jaxrl.envs import lookup
lookup.search("")
print(*(lookup.find(x).backend for x in ("CheetahRun", "ant", "Navix-Empty-5x5-v0", "hanabi")))
print(sorted(sys.modules.keys() & jax_suites.LIBRARIES.values()))
"""
    assert python("-c", script).splitlines() == ["playground brax navix jaxmarl", "[]"]


def test_ppo_has_a_preset_for_each_family_and_other_algorithms_assume_no_units():
    families = {x for suite in EXAMPLES for x in jax_suites.known_ids(suite).values()}
    assert families == {x for x in registry.PRESETS if x.startswith("jax_")}
    for family, algo in itertools.product(families, {x.preset for x in ALGORITHMS.values()}):
        own = presets.preset(algo, presets.EnvKind(family, "Any"))
        custom = presets.preset(algo, presets.EnvKind("custom", "Any", custom=True))
        has_table = algo == "ppo" or (algo, family) == ("flashsac", "jax_robots")
        assert (own != presets.evaluation(family) | custom) == has_table, (family, algo)
