"""A student learns a teacher's actions in the states that it reaches itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import OnPolicyState
from jaxrl.spaces import Box, Dict, Discrete
from tests.support import experiment_for, random_rollout, start, write_teacher


class Drift(jaxrl.JaxEnv):
    """The best action is the speed, which the actor can only work out from two places."""

    observation_space = Dict.of({"place": Box((1,)), "speed": Box((1,))})
    action_space = Box.bounded((1,), -2, 2)
    critic_keys = ("speed",)
    time_limit = 16

    def reset(self, key):
        state = {"place": jnp.zeros(1), "speed": jax.random.uniform(key, (1,), minval=-1)}
        return state, state

    def step(self, key, state, action):
        state = state | {"place": state["speed"] - state["place"] / 2}
        return state, jaxrl.EnvStep(state, 1 - jnp.abs(action - state["speed"])[0], False)


@pytest.mark.parametrize("of_teacher", [{}, {"core": "gru", "core_size": 4, "frame_stack": 2}])
def test_the_labels_are_the_teachers_actions_on_the_raw_observations(of_teacher, monkeypatch):
    """The student stacks three frames and squashes its actions, and the teacher does neither."""
    file = write_teacher(Drift, critic_keys=[], **of_teacher)
    given = {"frame_stack": 3, "action_bound": "tanh", "num_envs": 2, "rollout_length": 8}
    student = experiment_for(Drift, "distill", teacher=file, hidden=4, **given).algorithm

    def returning_labels(self, state, key, rollout, labels):
        return OnPolicyState(*state[:3]), labels

    monkeypatch.setattr(jaxrl.OnPolicyAlgorithm, "update", returning_labels)
    state, teacher, carry = start(student), jaxrl.load(file), None
    for seed in (0, 1):
        rollout = random_rollout(student, state, seed=seed)
        first = rollout.steps.first.at[0].set(seed == 0)
        rollout = rollout._replace(steps=rollout.steps._replace(first=first))
        state, labels = jax.jit(lambda *x: student.update(*x))(state, None, rollout)
        for t, valid in enumerate(np.asarray(rollout.valid)):
            newest = {name: np.asarray(x)[t, :, -1] for name, x in rollout.steps.obs.items()}
            action, carry = teacher.step(newest, carry, first=np.asarray(first)[t])
            assert action.all()
            np.testing.assert_allclose(2 * np.tanh(labels[t])[valid], action[valid], rtol=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action_space": Discrete(2)}, "a Discrete.* as the action, but the policy was made for"),
        ({"action_space": Box.bounded((1,), -1, 2)}, "-1.* as the action's low"),
        (
            {
                "observation_space": Dict.of({"place": Box((1,))}),
                "critic_keys": (),
                "reset": lambda _, key: ((), {"place": jnp.zeros(1)}),
                "step": lambda *_: ((), jaxrl.EnvStep({"place": jnp.zeros(1)}, 0.0, False)),
            },
            "it observes speed, and this env's observation has place",
        ),
    ],
)
def test_a_teacher_whose_spaces_do_not_fit_is_refused(changes, message):
    other = type("Other", (Drift,), changes)
    with pytest.raises(jaxrl.UsageError, match=f"teacher = .*{message}"):
        jaxrl.train("distill", other, teacher=write_teacher(Drift, critic_keys=[]))


def test_a_missing_changed_or_untrusted_teacher_is_named():
    with pytest.raises(jaxrl.UsageError, match="Give its run as teacher"):
        jaxrl.train("distill", Drift)
    with pytest.raises(jaxrl.UsageError, match="not the policy of teacher_sha256"):
        experiment_for(Drift, "distill", teacher=write_teacher(Drift), teacher_sha256="00")
    own = write_teacher("CartPole-v1", network="tests.networks.modules:Whole")
    with pytest.raises(jaxrl.UsageError, match="A teacher must have one of jaxrl's networks"):
        jaxrl.train("distill", "CartPole-v1", teacher=own)


def test_empty_critic_keys_show_the_actor_everything():
    assert experiment_for(Drift).env.spec.critic_keys == ("speed",)
    assert experiment_for(Drift, critic_keys=[]).env.spec.critic_keys == ()


@pytest.mark.exhaustive(minutes=1)
@pytest.mark.parametrize("memory", [{"frame_stack": 2}, {"core": "gru"}], ids=["history", "gru"])
def test_a_student_with_memory_nearly_matches_a_privileged_teacher_and_ppo_carries_on(memory):
    """A student must guess on the first step, which costs it 0.5 of the 16 that can be had."""
    teacher = jaxrl.train("ppo", Drift, critic_keys=[], gamma=0.5, steps=100_000, quiet=True)
    assert jaxrl.evaluate(teacher, episodes=200).mean > 15
    given = {"teacher": teacher, "steps": 60_000, "quiet": True}
    students = jaxrl.train("distill", Drift, seeds="0:8", **given, **memory)
    for member in range(8):
        assert jaxrl.evaluate(students, member=member, episodes=200).mean > 14.5
    later = jaxrl.train("ppo", Drift, init_from=students, steps=10_000, quiet=True)
    assert jaxrl.evaluate(later, episodes=200).mean > 14.5
