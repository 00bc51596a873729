"""A user's own robot: a puck on a rail with friction, which a motor is to bring to the middle."""

import jax
import jax.numpy as jnp
import mujoco
from ml_collections import config_dict
from mujoco import mjx
from mujoco_playground import MjxEnv, State

XML = """
<mujoco>
  <option timestep="0.05" iterations="2" ls_iterations="4"/>
  <worldbody>
    <body>
      <joint type="slide" axis="1 0 0" name="rail" frictionloss="{friction}"/>
      <geom size="0.1" mass="{mass}" contype="0" conaffinity="0"/>
    </body>
  </worldbody>
  <actuator><motor joint="rail" gear="5"/></actuator>
</mujoco>
"""
DEFAULTS = config_dict.create(ctrl_dt=0.05, sim_dt=0.05, episode_length=60, mass=1.0, friction=1.0)


class Puck(MjxEnv):
    xml_path = ""
    action_size = 1
    mj_model = property(lambda self: self._mj_model)
    mjx_model = property(lambda self: self._mjx_model)

    def __init__(self, config=DEFAULTS, config_overrides=None):
        super().__init__(config, config_overrides)
        self._mj_model = mujoco.MjModel.from_xml_string(XML.format(**self._config))
        self._mjx_model = mjx.put_model(self._mj_model, impl="jax")

    def reset(self, rng):
        data = mjx.make_data(self.mj_model, impl="jax")
        return self._state(data.replace(qpos=jax.random.uniform(rng, (1,), minval=-1)))

    def step(self, state, action):
        return self._state(mjx.step(self.mjx_model, state.data.replace(ctrl=action)))

    def _state(self, data):
        obs = jnp.concatenate([data.qpos, data.qvel])
        return State(data, obs, -jnp.abs(data.qpos[0]), jnp.zeros(()), {}, {})

    def domain_randomize(self, model, keys):
        """Draws masses from 0.5 to 3, and frictions from 0.3 to 1.5."""
        low, high = jnp.array([0.5, 0.3]), jnp.array([3.0, 1.5])
        scales = jax.vmap(lambda key: jax.random.uniform(key, (2,), minval=low, maxval=high))(keys)
        drawn = {
            "body_mass": scales[:, :1] * model.body_mass,
            "dof_frictionloss": scales[:, 1:] * model.dof_frictionloss,
        }
        in_axes = jax.tree.map(lambda _: None, model).replace(**dict.fromkeys(drawn, 0))
        return model.replace(**drawn), in_axes
