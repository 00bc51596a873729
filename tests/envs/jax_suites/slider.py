"""A user's own robot: a ball on a rail, which a motor pushes."""

import jax
import jax.numpy as jnp
import mujoco
from ml_collections import config_dict
from mujoco import mjx
from mujoco_playground import MjxEnv, State

XML = """
<mujoco>
  <option timestep="0.1" gravity="0 0 0"/>
  <worldbody>
    <body>
      <joint name="rail" type="slide" axis="1 0 0"/>
      <geom size="0.1" mass="2" contype="0" conaffinity="0"/>
    </body>
  </worldbody>
  <actuator><motor joint="rail"/></actuator>
</mujoco>
"""
PRESERVED = "AutoResetWrapper_preserve_info"


def default_config():
    return config_dict.create(ctrl_dt=0.1, sim_dt=0.1, episode_length=3, impl="warp", xml=XML)


class Slider(MjxEnv):
    """It observes its speed, the steps of all its episodes, and its mass at the reset."""

    def __init__(self, config=default_config(), config_overrides=None):  # noqa: B008
        super().__init__(config, config_overrides)
        self._mj_model = mujoco.MjModel.from_xml_string(self._config.xml)
        self._mjx_model = mjx.put_model(self._mj_model, impl=self._config.impl)

    def reset(self, rng):
        info = {PRESERVED: jnp.zeros(()), "mass": self.mjx_model.body_mass[1]}
        return self._state(mjx.make_data(self._mj_model, impl=self._config.impl), info)

    def step(self, state, action):
        data = mjx.step(self.mjx_model, state.data.replace(ctrl=action))
        return self._state(data, state.info | {PRESERVED: state.info[PRESERVED] + 1})

    def _state(self, data, info):
        obs = jnp.array([data.qvel[0], info[PRESERVED], info["mass"]])
        return State(data, obs, data.qvel[0], jnp.zeros(()), {"mass": info["mass"]}, info)

    def domain_randomize(self, model, keys):
        return with_masses(model, keys, 3, 5)

    xml_path = ""
    action_size = 1
    mj_model = property(lambda self: self._mj_model)
    mjx_model = property(lambda self: self._mjx_model)


def with_masses(model, keys, low, high):
    masses = jax.vmap(lambda key: jax.random.uniform(key, (2,), minval=low, maxval=high))(keys)
    in_axes = jax.tree.map(lambda _: None, model).replace(body_mass=0)
    return model.replace(body_mass=masses), in_axes


def heavy(model, keys):
    return with_masses(model, keys, 10, 11)
